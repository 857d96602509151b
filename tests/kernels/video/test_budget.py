import math
import random as randomness

import pytest
import torch
from torch.nn import functional as F

from kcli import references
from kcli.kernels import reblock, route_blocks, sparse_attention, video_attention
from kcli.kernels.common.softmax import LOG2_E
from kcli.kernels.video.budget.priority import block_priorities
from kcli.kernels.video.budget.probe import probe
from kcli.kernels.video.budget.search import guess_density
from kcli.kernels.video.layout import Video
from kcli.kernels.video.sparse.pack import new_packed, new_spread, pack
from kcli.references.video import budget
from kcli.references.video.sparse import in_blocks
from tests.kernels.video.support import ON_GPU, dense, video
from tests.support import DEVICE, DTYPES, assert_right, scrambled, upcast

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN

GRID = (4, 32, 32) if ON_GPU else (1, 16, 32)


def three_heads(dtype=torch.float16, head_dim=64):
    """One attends by content, one to its neighbours, and one to all."""
    tokens = math.prod(GRID)
    q, k, v = torch.randn(3, 1, tokens, 3, head_dim)
    kinds = torch.linalg.qr(torch.randn(head_dim, 4)).Q.T * head_dim**0.25
    q[0, :, 0] = k[0, :, 0] = 0.2 * q[0, :, 0] + 3 * kinds[torch.randperm(tokens) % 4]
    # Each tile has a direction of its own, so no cut finds them.
    curve = references.hilbert_midpoint_sample_indices(GRID, tokens)
    tiles = torch.eye(head_dim)[curve.argsort() // 64 % head_dim] * head_dim**0.25
    q[0, :, 1], k[0, :, 1] = 0.1 * q[0, :, 1] + 12 * tiles, 1.5 * k[0, :, 1] + 2 * tiles
    return tuple(x.to(DEVICE, dtype) for x in (q, k, v))


def errors_of(out, truth):
    return (out - truth).square().sum((1, 3)).sqrt() / truth.square().sum((1, 3)).sqrt()


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [torch.float16])
def test_each_head_gets_its_own_order_and_density(dtype):
    q, k, v = three_heads(dtype)
    out, stats = video_attention(q, k, v, GRID, return_stats=True)
    errors = errors_of(out, dense(*map(upcast, (q, k, v))))
    assert (errors <= 0.05).all()
    torch.testing.assert_close(stats.error, errors.float(), rtol=0.3, atol=0.005)
    assert stats.order[0, :2].tolist() == [0, 1]
    assert stats.density[0, 2] == 1
    least = references.video_attention(q, k, v, GRID, return_stats=True)[1].density
    assert (least[0, :2] < 0.6).all()
    assert (stats.density <= 1.3 * least + 0.03).all()


@pytest.mark.parametrize("seed", range(8 if ON_GPU else 3))
def test_without_a_budget_it_is_dense_attention(seed):
    random = randomness.Random(seed)
    grid = [(1, 1, 3), (2, 7, 10), (1, 8, 16), (5, 21, 43)][seed % 4]
    start, after = random.choice((0, 3)), random.choice((0, 70))
    q, k, v, _ = video(math.prod(grid), start + after, 2, 2, random.choice((8, 88, 128)))
    q, k, v = (scrambled(x, random) if seed == 1 else x for x in (q, k[:, :, :1], v[:, :, :1]))
    key_lens = torch.tensor([q.shape[1], q.shape[1] - after // 2], device=DEVICE)
    options = {"video_start": start, "key_lens": key_lens, "scale": 0.1}
    out, lse, stats = video_attention(
        q, k, v, grid, max_error=0, return_lse=True, return_stats=True, **options
    )
    mask = (torch.arange(q.shape[1], device=DEVICE) < key_lens[:, None])[:, None, None]

    def exact(q, k, v):
        logits = (0.1 * q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).masked_fill(~mask, -math.inf)
        return dense(q, k, v, attn_mask=mask, scale=0.1), logits.to(
            torch.promote_types(q.dtype, lse.dtype)
        ).logsumexp(3)

    assert_right([out, lse], exact(*map(upcast, (q, k, v))), exact(q, k, v))
    assert (stats.density == 1).all()
    assert not stats.error.any()


def test_the_budget_holds_with_text_on_both_sides_and_hidden_keys():
    q, k, v = (
        torch.cat([torch.randn_like(x[:, :70]), x, torch.randn_like(x[:, :9])], 1)
        for x in three_heads(head_dim=88)
    )
    q, k, v = (x.repeat(2, 1, 1, 1) for x in (q[:, :, [0] * (1 + ON_GPU)], k[:, :, :1], v[:, :, :1]))
    key_lens = torch.tensor([q.shape[1] - 4, 200], device=DEVICE)
    mask = torch.arange(q.shape[1], device=DEVICE) < key_lens[:, None]
    truth = dense(*map(upcast, (q, k, v)), attn_mask=mask[:, None, None])
    k[~mask] = v[~mask] = math.nan
    out, stats = video_attention(q, k, v, GRID, video_start=70, key_lens=key_lens, return_stats=True)
    assert (errors_of(out, truth) <= 0.05).all()
    assert (errors_of(out[:, :70], truth[:, :70]) < 0.002).all()
    least = references.video_attention(
        q[:1], k[:1], v[:1], GRID, video_start=70, key_lens=key_lens, return_stats=True
    )
    assert (stats.density[0] <= 1.3 * least[1].density + 0.03).all()
    assert (stats.density[0] < 1).all()
    assert (stats.density[1] == 1).all()


def test_a_head_that_is_not_finite_or_all_zero_spoils_no_other():
    q, k, v = three_heads()
    q[0, 5, 1], v[:, :, 2] = math.nan, 0
    out = video_attention(q, k, v, GRID)
    assert errors_of(out, dense(*map(upcast, (q, k, v))))[0, 0] <= 0.05
    assert not out[:, :, 2].any()


@pytest.mark.gpu
def test_a_given_layout_takes_the_place_of_reblocks():
    q, k, v = (x[:, :, :1] for x in three_heads())
    own = video_attention(q, k, v, GRID, return_stats=True)
    assert torch.equal(
        own[0], video_attention(q, k, v, GRID, layout=reblock(q, k, GRID, layout_reuse="q_from_k"))
    )
    out, stats = video_attention(q, k, v, GRID, layout=video(math.prod(GRID))[3], return_stats=True)
    assert stats.density > 2 * own[1].density
    assert errors_of(out, dense(*map(upcast, (q, k, v)))) <= 0.05


@pytest.mark.parametrize(
    ("head_dim", "scale", "dtype"), [(88, -0.1, torch.float16), (64, 0.1, torch.float32)]
)
def test_the_priorities_and_the_probes_errors_are_the_references(head_dim, scale, dtype):
    blocks = 132 if ON_GPU else 4
    q, k, v, layout = video(blocks * 64 + 3, 7, head_dim=head_dim, dtype=dtype)
    where, scale_log2 = (
        Video(2, blocks * 64 + 3, torch.tensor([blocks * 64 + 8], device=DEVICE)),
        scale * LOG2_E.value,
    )
    sample = q[0, :64, 0] - q[0, :64, 0].mean(0)
    mean, padded = (F.pad(x, (0, -head_dim % 64)) for x in (q[0, :64, 0].float().mean(0), sample))
    packed, spread = new_packed(q, where), new_spread(padded[None, None], where)
    pack(k, v, layout.k_perm, mean, where, scale_log2, packed, spread)
    priorities = block_priorities(where.of(q), layout.q_perm, spread, scale_log2, blocks)
    half = block_priorities(where.of(q), layout.q_perm, spread, scale_log2, blocks // 2)
    assert torch.equal(half[..., :blocks], priorities[:, :, ::2, :blocks])
    sides = (
        in_blocks(x[0, 2:, 0].double(), perm[0, 0]) for x, perm in ((q, layout.q_perm), (k, layout.k_perm))
    )
    expected = budget.block_priorities(*sides, sample.double(), scale) * LOG2_E.value
    expected += 2 * math.log2(LOG2_E.value)  # its variances are in base 2 too
    torch.testing.assert_close(priorities[0, 0, :, :blocks].double(), expected, atol=0.03, rtol=0)

    # With as many samples as queries, each is taken once.
    thresholds = (
        expected[expected.isfinite()].quantile(torch.tensor([0.2, 0.6]).to(expected)).float()[None, None]
    )
    found = probe(q, layout.q_perm, packed, priorities, thresholds, where, scale_log2, blocks * 64)
    queries = 2 + layout.q_perm[0, 0, : blocks * 64].view(64, blocks).T.flatten().long()
    channels, tiles = 16, torch.arange(blocks * 64, device=DEVICE) // 64
    slices = tiles % math.ceil(head_dim / channels)
    weights = (
        (torch.arange(head_dim, device=DEVICE) // channels == slices[:, None])
        * 64
        / slices.bincount()[slices, None]
    )

    def attend(threshold):
        route = budget.route_of(priorities[..., :blocks].float() >= threshold)
        options = {"video_start": 2, "key_lens": where.key_lens, "scale": scale, "queries": queries}
        options |= {"route": route, "sample": upcast(q[:, :64])}
        return references.sparse_attention(*map(upcast, (q, k, v)), layout, **options)[0, :, 0]

    exact = attend(-math.inf)
    squares = [((attend(threshold) - exact).square() * weights).sum(1) for threshold in thresholds[0, 0]]
    expected = torch.stack([*squares, (exact.square() * weights).sum(1)])
    torch.testing.assert_close(found[0, 0].double(), expected, rtol=0.02, atol=1e-6)


@pytest.mark.parametrize(("strays", "least", "most"), [(0, 0.099, 0.101), (1, 0.099, 0.101), (2, 0.5, 1)])
def test_one_stray_query_does_not_move_the_guess(strays, least, most):
    densities = 2.0 ** torch.arange(-7, 1)
    squares = torch.cat([(0.005 / densities).square(), torch.ones(1)])[:, None].repeat(1, 256)
    squares[:7, :strays] = 1
    assert least < guess_density(densities, squares, 0.05) <= most


def all_four(q, k, v, key_lens):
    layout = reblock(q, k, (2, 8, 8), layout_reuse="q_from_k", video_start=3, key_lens=key_lens)
    route = route_blocks(q, k, layout, density=0.5, key_lens=key_lens)
    sparse = sparse_attention(q, k, v, layout, route=route, key_lens=key_lens, return_lse=True)
    options = {"max_error": 0.9, "video_start": 3, "key_lens": key_lens}
    out, stats = video_attention(q, k, v, (2, 8, 8), return_stats=True, **options)
    return layout.q_perm, layout.k_inverse, route, *sparse, out, *stats


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_they_compile_whole_and_follow_autocast(backend):
    q, k, v, _ = video(128, 9)
    key_lens = torch.tensor([133], device=DEVICE)
    with torch.autocast(DEVICE.type, torch.float16):
        compiled = torch.compile(all_four, fullgraph=True, backend=backend)(q.float(), k.float(), v, key_lens)
    torch.testing.assert_close(compiled, all_four(q, k, v, key_lens), rtol=0, atol=0)


def test_a_layouts_start_crosses_into_and_out_of_compiled_code():
    q, k, v, _ = video(128, 9)
    compile = torch.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    layout = compile(reblock)(q, k, (2, 8, 8), video_start=9)
    expected = sparse_attention(q, k, v, reblock(q, k, (2, 8, 8), video_start=9))
    assert torch.equal(compile(sparse_attention)(q, k, v, layout), expected)


@pytest.mark.gpu
def test_it_never_waits_for_the_gpu_and_a_graph_replays_it():
    q, k, v = three_heads()
    expected = video_attention(q, k, v, GRID, return_stats=True)
    inputs = [torch.randn_like(q) for _ in range(3)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = video_attention(*inputs, GRID, return_stats=True)
    for _ in range(2):
        torch._foreach_copy_(inputs, [q, k, v])
        graph.replay()
    torch.testing.assert_close(replayed, expected, rtol=0, atol=0)


def test_an_empty_batch():
    q, k, v, _ = video(128, batch=0)
    out, stats = video_attention(q, k, v, (2, 8, 8), return_stats=True)
    assert (out.shape, stats.density.shape) == (q.shape, (0, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_error": 1}, "max_error is 1, but must be at least 0 and below 1"),
        ({"max_error": -0.01}, "max_error is -0.01"),
        ({"max_error": math.nan}, "max_error is nan"),
        ({"max_error": "5%"}, "max_error is a str"),
        ({"grid": (3, 8, 8)}, r"grid \(3, 8, 8\) has 192 tokens, but q has only 128"),
        ({"grid": (8, 16)}, r"must be \(T, H, W\)"),
        ({"video_start": 2}, "q has only 126 after video_start=2"),
        ({"layout": video(64)[3]}, r"layout orders 64 tokens, but grid \(2, 8, 8\) has 128"),
        ({"return_stats": "yes"}, "return_stats is 'yes'"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        video_attention(*video(128)[:3], **{"grid": (2, 8, 8)} | change)
