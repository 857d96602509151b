import math
import random as randomness

import pytest
import torch
from torch.nn import functional as F

from kcli import references
from kcli.kernels import BlockLayout, route_blocks, sparse_attention
from kcli.kernels.video.sparse.route import best_blocks
from kcli.references.video.reblock import layout_of
from tests.support import DEVICE, DTYPES, assert_right, scrambled, upcast

ON_GPU = DEVICE.type == "cuda"


def video(video_len, context=0, batch=1, heads=1, head_dim=64, dtype=torch.float16):
    """q, k, v and a random layout."""
    q, k, v = torch.randn(3, batch, video_len + context, heads, head_dim).to(DEVICE, dtype)
    return (
        2 * q + 1,
        k,
        v,
        BlockLayout(*layout_of(*torch.rand(2, batch, heads, video_len).to(DEVICE).argsort())),
    )


def assert_attends_rightly(*inputs, **options):
    out = sparse_attention(*inputs, **options)
    if "route" not in options:
        options["route"] = route_blocks(*inputs[:2], inputs[3], density=options.get("density", 0.1))
    truth = references.sparse_attention(*map(upcast, inputs), **options)
    assert_right([out], [truth], [references.sparse_attention(*inputs, **options)])
    return out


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


def test_more_summaries_than_a_tile_holds():
    assert_attends_rightly(*video(65 * 64), density=0.01)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("density", "equal_queries"), [(1, False), (0.1, True)])
def test_where_it_is_dense_attention(dtype, density, equal_queries):
    q, k, v, layout = video(200, 3, dtype=dtype)
    q = q[:, :1].expand_as(q) if equal_queries else q

    def dense(*inputs):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)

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
    assert torch.equal(best_blocks(q_means, k_means, density), best_first[..., :length].sort().values.int())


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
        ({"v": torch.zeros(1, 128, 1, 64)}, "v has dtype torch.float32"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    arguments = dict(zip(("q", "k", "v", "layout"), video(128), strict=True)) | change
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_attention(**arguments)
    if change.keys() <= {"density", "layout"}:
        with pytest.raises((TypeError, ValueError), match=message):
            route_blocks(**{name: value for name, value in arguments.items() if name != "v"})
