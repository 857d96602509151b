import math
import random as randomness

import pytest
import torch

from kcli import references
from kcli.kernels import BlockLayout, reblock, route_blocks, sparse_attention
from kcli.kernels.runtime.config import override
from kcli.kernels.video.sparse.config import SparseConfig
from kcli.kernels.video.sparse.route import best_blocks, route_length
from kcli.references.video.budget import route_of
from tests.kernels.video.support import ON_GPU, dense, video
from tests.support import DEVICE, DTYPES, assert_right, scrambled, upcast


@pytest.fixture(params=[1, pytest.param(0, marks=pytest.mark.gpu)], ids=["chosen", "plain Triton"])
def each_kernel(request):
    with override(SparseConfig, gluon=request.param):
        yield


def assert_attends_rightly(*inputs, **options):
    results = sparse_attention(*inputs, **options)
    if "route" not in options:
        routing = {name: options[name] for name in options.keys() & {"density", "video_start", "key_lens"}}
        options["route"] = route_blocks(*inputs[:2], inputs[3], **routing)
    truths = references.sparse_attention(*map(upcast, inputs), **options)
    found = results, truths, references.sparse_attention(*inputs, **options)
    assert_right(*(each if options.get("return_lse") else [each] for each in found))


@pytest.mark.parametrize("seed", range(30 if ON_GPU else 8))
def test_any_shape_and_strides(seed):
    random = randomness.Random(seed)
    video_len = 64 * random.randint(1, 150 if ON_GPU else 4) + random.choice((0, 1, 63))
    dtype = (torch.float16, torch.bfloat16 if ON_GPU else torch.float32)[seed % 2]
    batch, heads = random.choice([(1, 1), (1, 2), (2, 1)])
    q, k, v, layout = video(
        video_len, random.choice((0, 1, 70)), batch, heads, random.choice((64, 128)), dtype
    )
    if seed < 4 or not ON_GPU:  # on a GPU every new pattern of strides is a compilation
        q, k, v = (scrambled(x, random) for x in (q, k, v))
        layout = BlockLayout(*(scrambled(ids, random) for ids in layout))
    density = random.uniform(0.01, 0.7)
    route = route_blocks(q, k, layout, density=density)
    assert route.dtype == torch.int32
    assert torch.equal(route, references.route_blocks(q.double(), k.double(), layout, density=density))
    assert_attends_rightly(q, k, v, layout, density=density)


@pytest.mark.parametrize("seed", range(24 if ON_GPU else 6))
def test_what_real_models_pass(seed, each_kernel):
    random = randomness.Random(seed)
    video_len = 64 * random.randint(1, 140 if ON_GPU else 3) + random.choice((0, 9))
    start, after = random.choice((0, 1, 70, 226)[: 3 + ON_GPU]), random.choice((0, 5, 64, 130))
    heads, head_dim = (2, 88) if seed % 2 else (1, random.choice((16, 96)))
    q, k, v, layout = video(video_len, start + after, 2, heads, head_dim)
    k, v, key_lens = k[:, :, :1], v[:, :, :1], [start + video_len + random.randint(0, after) for _ in q]
    for sequence, key_len in enumerate(key_lens):
        k[sequence, key_len:] = v[sequence, key_len:] = math.nan
    options = {"video_start": start, "key_lens": torch.tensor(key_lens, device=DEVICE), "return_lse": True}
    assert_attends_rightly(q, k, v, layout, density=random.uniform(0.1, 0.9), **options)


@pytest.mark.parametrize("seed", range(8 if ON_GPU else 2))
def test_routes_of_any_length_and_overlap(seed, each_kernel):
    blocks = 7 + seed * 41 if ON_GPU else 4 + seed
    inputs = video(blocks * 64, seed % 2, heads=3 if ON_GPU else 1, head_dim=128)
    chances = torch.rand(*inputs[3].q_perm.shape[:2], blocks, 1) * 1.4 - 0.2
    assert_attends_rightly(
        *inputs, route=route_of(torch.rand(blocks) * torch.rand(blocks, blocks) ** 0.1 < chances).to(DEVICE)
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_keys_that_end_within_the_video_or_before_it_give_dense_attention(each_kernel):
    key_lens = torch.tensor([0, 2, 100, 999, -3], device=DEVICE).repeat(60 if ON_GPU else 1)
    q, k, v, layout = video(128, 7, batch=len(key_lens))
    v[2, 100:] = math.nan
    out, lse = sparse_attention(q, k, v, layout, video_start=3, key_lens=key_lens, return_lse=True)
    assert not out[key_lens <= 0].any()
    assert (lse[key_lens <= 0] == -math.inf).all()
    for sequence in (1, 2):
        inputs = [q[sequence, None], *(x[sequence, None, : key_lens[sequence]] for x in (k, v))]
        assert_right([out[sequence, None]], [dense(*map(upcast, inputs))], [dense(*inputs)])
    assert torch.equal(out[3], sparse_attention(q, k, v, layout, video_start=3)[3])


def test_a_layout_remembers_where_its_video_starts():
    q, k, v, _ = video(128, 9)
    layout = reblock(q, k, (2, 8, 8), video_start=9)
    out = sparse_attention(q, k, v, layout)
    assert torch.equal(out, sparse_attention(q, k, v, BlockLayout(*layout), video_start=9))
    with pytest.raises(ValueError, match="video_start is 0, but layout was built with video_start=9"):
        sparse_attention(q, k, v, layout, video_start=0)


def test_more_summaries_than_a_tile_holds():
    assert_attends_rightly(*video(65 * 64), density=0.01)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("density", "equal_queries"), [(1, False), (0.1, True)])
def test_where_it_is_dense_attention(dtype, density, equal_queries):
    q, k, v, layout = video(200, 3, dtype=dtype)
    q = q[:, :1].expand_as(q) if equal_queries else q

    out = sparse_attention(q, k, v, layout, density=density)
    assert_right([out], [dense(*map(upcast, (q, k, v)))], [dense(q, k, v)])


@pytest.mark.parametrize("scale", [1, 0, -0.3])
def test_any_scale(scale):
    assert_attends_rightly(*video(130), scale=scale)


def test_a_given_route_counts_each_block_once_and_ignores_what_is_no_block():
    inputs = video(192, 2)
    route = torch.tensor([[[[2, 0, 2], [-1, 1, 3], [-1, -1, 1 << 40]]]], device=DEVICE)
    assert_attends_rightly(*inputs, route=route)
    assert_attends_rightly(*inputs, route=route[..., :0].int())
    own = route_blocks(*inputs[:2], inputs[3], density=0.5)
    assert torch.equal(sparse_attention(*inputs, route=own), sparse_attention(*inputs, density=0.5))


@pytest.mark.parametrize(
    ("blocks", "density", "length"),
    [(5, 0.5, 3), (5, 0.01, 1), (5, 1, 5), (130, 0.9, 117) if ON_GPU else (66, 0.9, 59)],
)
def test_a_routes_length_rounds_half_up_and_ties_go_to_the_lower_block(blocks, density, length):
    q_means, k_means = torch.randint(-1, 2, (2, 1, 1, blocks, 64)).float().to(DEVICE)
    q_means[..., 2:] = 0
    best_first = (q_means @ k_means.mT).argsort(descending=True, stable=True)
    route = torch.empty(1, 1, blocks, route_length(blocks, density), dtype=torch.int32, device=DEVICE)
    best_blocks(q_means, k_means, route)
    assert torch.equal(route, best_first[..., :length].sort().values.int())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_non_finite_head_has_a_valid_route_and_spoils_no_other():
    q, k, v, layout = video(192, heads=2)
    clean = sparse_attention(q, k, v, layout, density=0.5)
    q[0, 0, 0], k[0, 5, 0] = math.nan, math.inf
    route = route_blocks(q, k, layout, density=0.5)
    assert ((route >= 0) & (route < 3)).all()
    assert (route.diff() > 0).all()
    assert torch.equal(sparse_attention(q, k, v, layout, density=0.5)[:, :, 1], clean[:, :, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"density": 0}, "density is 0, but must be above 0 and at most 1"),
        ({"density": 1.01}, "density is 1.01"),
        ({"density": math.nan}, "density is nan"),
        ({"density": "0.1"}, "density is a str"),
        ({"scale": math.inf}, "scale is inf"),
        ({"layout": None}, "layout is a NoneType"),
        ({"layout": video(192)[3]}, "layout orders 192 tokens"),
        ({"layout": video(63)[3]}, "layout orders 63 tokens"),
        ({"layout": video(128, heads=2)[3]}, r"layout.q_perm has shape \[1, 2, 128\]"),
        ({"route": torch.zeros(1, 1, 3, 1).int()}, r"route has shape \[1, 1, 3, 1\]"),
        ({"video_start": 1}, "layout orders 128 tokens, .* at most the 127"),
        ({"key_lens": [128]}, "key_lens is a list"),
        ({"key_lens": torch.ones(1, 128, dtype=torch.bool)}, r"key_lens has shape \[1, 128\]"),
        ({"return_lse": 1}, "return_lse is 1"),
        ({"v": torch.zeros(1, 128, 1, 64)}, "v has dtype torch.float32"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    arguments = dict(zip(("q", "k", "v", "layout"), video(128), strict=True)) | change
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_attention(**arguments)
    if change.keys() <= {"density", "layout", "video_start", "key_lens"}:
        with pytest.raises((TypeError, ValueError), match=message):
            route_blocks(**{name: value for name, value in arguments.items() if name != "v"})
