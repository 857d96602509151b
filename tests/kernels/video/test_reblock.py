import math
import random as randomness
import weakref

import numpy as np
import pytest
import torch

from kcli import kernels, references
from kcli.kernels import reblock
from kcli.kernels.runtime.device import CACHED_GRIDS, upload
from kcli.kernels.video.reblock.cut import first_order
from kcli.kernels.video.reblock.hilbert import cached_sample
from kcli.kernels.video.reblock.tree import plan_tree
from kcli.plugins.video.batched import node_groups
from kcli.plugins.video.case import Video, draw
from kcli.plugins.video.checks import check_layout
from tests.support import DEVICE, DTYPES, assert_right, run_python, scrambled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN


def tokens(count, heads=1, head_dim=64, dtype=torch.float16, batch=1):
    return torch.randn(2, batch, count, heads, head_dim).to(DEVICE, dtype)


def assert_same(layout, other):
    assert all(map(torch.equal, layout, other))


@pytest.mark.parametrize("seed", range(20))
def test_the_hilbert_sample_is_the_references(seed):
    random = randomness.Random(seed)
    grid, count = [random.choice((1, 2, 3, 8, 9, 33)) for _ in range(3)], random.randrange(1, 200)
    sample = kernels.hilbert_midpoint_sample_indices(grid, count, DEVICE)
    assert sample.dtype == torch.int64
    assert torch.equal(sample, references.hilbert_midpoint_sample_indices(grid, count, DEVICE))


def test_the_hilbert_sample_needs_no_gpu_and_is_the_callers_own():
    call = "from kcli.kernels import hilbert_midpoint_sample_indices as f; f([3, 5, 7], 4).zero_()"
    assert run_python("-c", f"{call}; print(f((3, 5, 7), 4).tolist())").stdout == "[57, 17, 81, 103]\n"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("moment", "head_dim"), [("raw", 128), ("unit", 128), ("raw", 88)])
def test_factors(dtype, moment, head_dim):
    query, key = (
        scrambled(x[0].transpose(0, 1), randomness.Random(0)) for x in tokens(300, 3, head_dim, dtype)
    )
    query[1] = 0
    indices = kernels.hilbert_midpoint_sample_indices((3, 10, 10), 170)  # on the CPU
    factors = kernels.landmark_direction_factors(query, key, indices, moment, 0.01)
    assert_right(
        factors,
        references.landmark_direction_factors(query.double(), key.double(), indices, moment, 0.01),
        references.landmark_direction_factors(query, key, indices, moment, 0.01),
    )
    identity = torch.eye(head_dim, device=DEVICE).expand(3, -1, -1)
    assert torch.equal(factors[0][1], identity[0])
    for index, side in enumerate(("key", "query")):
        single = kernels.landmark_single_direction_factor(query, key, indices, side, moment, 0.01)
        one_sided = kernels.landmark_direction_factors(query, key, indices, moment, 0.01, m2_side=side)
        assert_same((single, one_sided[index], one_sided[1 - index]), (factors[index], single, identity))


def test_the_factor_of_a_nearly_singular_moment_keeps_its_precision():
    query, one_sample = tokens(9, 4, 128)[0, 0].transpose(0, 1), torch.tensor([3])
    truth, yardstick = (
        references.landmark_direction_factors(x, x, one_sample) for x in (query.double(), query)
    )
    assert_right(kernels.landmark_direction_factors(query, query, one_sample), truth, yardstick)


def test_a_factor_that_does_not_exist_is_nan_and_a_bad_index_is_named():
    query = tokens(70)[0, 0].transpose(0, 1)
    query[..., 5] = 0
    assert (
        kernels.landmark_single_direction_factor(query, query, torch.arange(70), "key", ridge=0).isnan().all()
    )
    with pytest.raises(ValueError, match="indices holds 70, but query has 70 tokens"):
        kernels.landmark_direction_factors(query, query, torch.arange(71))
    with pytest.raises(ValueError, match="feature_side is 'both'"):
        kernels.landmark_single_direction_factor(query, query, torch.arange(7), "both")
    if DEVICE.type == "cuda":
        assert kernels.landmark_direction_factors(query, query, torch.arange(71).cuda())[0].isnan().all()


@pytest.mark.parametrize("blocks", [*range(1, 70), 127, 255, 256, 257, 511, 1134, 4097])
def test_the_plan_makes_the_references_cuts(blocks):
    tree = plan_tree(blocks)
    planned = [
        (first, size)
        for round_ in tree.rounds
        for level in round_.levels
        for first, size, _ in tree.table[level.first_row :][: level.rows].tolist()
    ]
    groups = node_groups(blocks, torch.device("cpu"))
    starts = [(first, cuts) for places, cuts in groups for first in places[:, 0].tolist()]
    expected = [((first + a) // 64, (b - a) // 64) for first, cuts in starts for a, _, b in cuts]
    assert sorted(planned) == sorted(expected)
    assert sum(round_.nodes.rows for round_ in tree.rounds) == len(starts)


@pytest.mark.parametrize("count", [65, 319, 1300, 10303])
def test_selection_is_exact_and_ties_go_to_the_lower_id(count):
    values = torch.tensor([0.0, -0.0, 1e-45, 1, 1 + 2**-23, 3e38, math.inf])
    rarely_long = torch.multinomial(torch.tensor([count, count, count, 40.0, 40, 9, 3]), count, True)
    norms = torch.stack([values[rarely_long], torch.rand(count), torch.ones(count)])[None]
    longest_first, tail = norms.argsort(descending=True, stable=True), count % 64
    expected = torch.cat(
        [longest_first[..., tail:].sort().values, longest_first[..., :tail].sort().values], -1
    )
    assert torch.equal(first_order(norms.to(DEVICE)).cpu(), expected.int())


@pytest.mark.parametrize("dtype", DTYPES)
def test_separate_clusters_become_the_references_blocks(dtype):
    cluster = torch.randperm(7 * 64) % 7
    angles = torch.tensor([0, 0.15, 0.37, 0.56, 0.86, 1.07, 1.4])[cluster] + 0.02 * torch.rand(7 * 64)
    q, k = tokens(7 * 64, dtype=dtype)
    k.zero_()[0, :, 0, :2] = torch.stack([angles.cos(), angles.sin()], 1).to(k)
    layout = reblock(q, k, (7, 8, 8), layout_reuse="q_from_k", ridge=10)
    assert_same(
        layout, references.reblock(q.double(), k.double(), (7, 8, 8), layout_reuse="q_from_k", ridge=10)
    )
    assert (cluster[layout.k_perm.cpu()].view(7, 64).diff() == 0).all()


@pytest.mark.parametrize("seed", range(40 if DEVICE.type == "cuda" else 8))
def test_any_shape_mode_and_strides(seed):
    random = randomness.Random(seed)
    grid = random.randint(1, 60 if DEVICE.type == "cuda" else 3), random.randint(8, 11), random.randint(8, 12)
    dtype = (torch.float16, torch.bfloat16 if DEVICE.type == "cuda" else torch.float32)[seed % 2]
    batch, heads = random.choice([(1, 1), (1, 2), (2, 1)])
    pair = tokens(math.prod(grid) + random.choice((0, 9)), heads, random.choice((64, 88, 128)), dtype, batch)
    # On a GPU every new pattern of strides is a compilation.
    q, k = (scrambled(x, random) if seed < 4 or DEVICE.type == "cpu" else x for x in pair)
    options = {
        "layout_reuse": ("independent", "q_from_k", "k_from_q")[seed % 3],
        "m2_side": ("both", "key", "query", "none")[seed // 2 % 4],
        "moment": random.choice(("raw", "unit")),
    }
    layout = reblock(q, k, grid, **options)
    assert {(ids.dtype, ids.shape) for ids in layout} == {(torch.int32, (batch, heads, math.prod(grid)))}
    check_layout({"q": q, "k": k, "grid": grid} | options, vars(layout))


def test_a_tree_of_several_rounds_is_the_references():
    q, k = tokens(35 * 64 + 3, dtype=torch.float32)
    grid, options = (1, 1, 35 * 64 + 3), {"layout_reuse": "k_from_q", "ridge": 0.1}
    assert_same(reblock(q, k, grid, **options), references.reblock(q.double(), k.double(), grid, **options))


@pytest.mark.parametrize("factor", [2.0**-9, 2.0**12])
def test_the_size_of_fp16_inputs_changes_nothing(factor):
    q, k = (tokens(200) * 8).round() / 8
    options = {"grid": (2, 10, 10), "layout_reuse": "q_from_k"}
    assert_same(reblock(q * factor, k * factor, **options), reblock(q, k, **options))


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_shortcut_changes_a_bit(dtype):
    grid = (30, 9, 15) if DEVICE.type == "cuda" else (1, 9, 15)
    q, k = tokens(math.prod(grid), dtype=dtype)
    both = tuple(reblock(q, k, grid))
    assert_same(reblock(q, k, grid, layout_reuse="q_from_k"), both[2:] * 2)
    assert_same(reblock(q, k, grid, layout_reuse="k_from_q", m2_side="query"), both[:2] * 2)
    # All-zero queries have the identity as their factor.
    assert_same(
        reblock(q * 0, k, grid, layout_reuse="q_from_k"), tuple(reblock(q, k, grid, m2_side="query"))[2:] * 2
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_degenerate_heads_give_a_permutation_and_spoil_no_other(dtype):
    video_len = 12_000 if DEVICE.type == "cuda" else 131
    q, k = tokens(video_len, 7, dtype=dtype)
    q[:, :, 0] = k[:, :, 0] = 0
    k[:, :, 1] = k[0, 0, 1].clone()
    k[:, :, 2] = math.nan
    q[:, :, 3] = math.inf
    k[:, ::3, 4, 0] = -math.inf
    k[:, :, 5] = k[:, :, 5].sign() * torch.finfo(dtype).max
    options = {"grid": (1, 1, video_len), "layout_reuse": "q_from_k"}
    layout, ids = reblock(q, k, **options), torch.arange(video_len, device=DEVICE)
    assert (layout.k_perm.sort().values == ids).all()
    assert torch.equal(layout.k_inverse, layout.k_perm.argsort().int())
    # Ties go to the lower id. The interpreter's products round equal rows unequally, so they do not tie.
    assert (layout.k_perm[0, : 2 if DEVICE.type == "cuda" else 1] == ids.roll(-(video_len % 64))).all()
    assert torch.equal(layout.k_perm[:, 6:], reblock(q[:, :, 6:], k[:, :, 6:], **options).k_perm)


def test_an_empty_batch_and_other_spellings_of_a_grid():
    q, k = tokens(70, batch=0)
    for grid in ([1, 7, 10], torch.Size([1, 7, 10]), np.array([1, 7, 10]), torch.tensor([1, 7, 10])):
        layout = reblock(q, k, grid)
        assert layout.q_perm.shape == (0, 1, 70)
    assert kernels.route_blocks(q, k, layout).shape == (0, 1, 1, 1)
    assert kernels.sparse_attention(q, k, k, layout).shape == q.shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (3, 8, 8)}, r"grid \(3, 8, 8\) has 192 tokens, but q has only 128"),
        ({"grid": (1, 7, 9)}, "has 63 tokens, but must have at least 64"),
        ({"grid": (8, 16)}, r"grid is \(8, 16\), but must be \(T, H, W\)"),
        ({"grid": (-2, -8, 8)}, "three ints from 1"),
        ({"grid": (2.0, 8, 8)}, "three ints from 1"),
        ({"grid": 128}, "grid is 128"),
        ({"layout_reuse": "shared"}, "layout_reuse is 'shared', but must be 'independent' or"),
        ({"m2_side": "k"}, "m2_side is 'k'"),
        ({"moment": None}, "moment is None"),
        ({"ridge": -1}, "ridge is -1, but must be at least 0"),
        ({"ridge": math.nan}, "ridge is nan"),
        ({"k": tokens(128, heads=2)[0]}, "k has 2 heads, but their number must divide q's 1"),
        ({"k": tokens(129)[0]}, r"k has shape \[1, 129, 1, 64\]"),
        ({"video_start": 1}, "has 128 tokens, but q has only 127 after video_start=1"),
        ({"video_start": -1}, "video_start is -1"),
        ({"q": torch.zeros(1, 128, 1, 136)}, "q has head size 136, but must have 1 to 128"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    q, k = tokens(128)
    with pytest.raises(ValueError, match=message):
        reblock(**{"q": q, "k": k, "grid": (2, 8, 8)} | change)


@pytest.mark.gpu
def test_recall_on_the_scene_is_the_references():
    given = draw(Video((8, 24, 40), 8), DEVICE, "qk")
    q, k = given["q"], given["k"]
    exact = references.reblock(**given | {"q": q.double(), "k": k.double()})
    ours, theirs = (references.recall(q, k, layout).mean().item() for layout in (reblock(**given), exact))
    assert ours >= 0.78
    assert ours == pytest.approx(theirs, abs=0.03)


@pytest.mark.gpu
def test_the_whole_method_neither_waits_for_the_gpu_nor_minds_a_graph():
    q, k = tokens(9000, 3, 128, torch.bfloat16)

    def attend(grid):
        return kernels.sparse_attention(q, k, k, reblock(q, k, grid))

    attend((5, 41, 41))  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        attend((5, 41, 42))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend((5, 41, 43))  # a grid whose tables do not exist yet
    for width in range(4 * CACHED_GRIDS):  # which push its tables out of every cache
        reblock(q, k, (2, 32, 1 + width))
    for _ in range(2):
        k.normal_()
        graph.replay()
        assert torch.equal(out, attend((5, 41, 43)))


def test_the_tables_of_old_grids_are_freed():
    tables = []
    for side in range(1, 5 * CACHED_GRIDS):
        tables += [weakref.ref(table) for table in (cached_sample((1, 2, side), 2), plan_tree(side).table)]
        upload(tables[-1](), DEVICE)
    assert [table() for table in tables[:2]] == [None, None]


@pytest.mark.gpu
def test_a_full_size_build_is_small_and_repeats():
    q, k = torch.randn(2, 1, 72576, 24, 128, dtype=torch.bfloat16, device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layout = reblock(q, k, (21, 54, 64), layout_reuse="q_from_k")
    assert torch.cuda.max_memory_allocated() - before < 2 * k.nbytes
    for _ in range(10):
        assert_same(reblock(q, k, (21, 54, 64), layout_reuse="q_from_k"), layout)


@pytest.mark.gpu
def test_rows_beyond_two_billion_elements():
    q, k = tokens(1100, 1, 128, torch.bfloat16)
    far = k.new_empty_strided(k.shape, (0, 1 << 21, 128, 1)).copy_(k)
    layout = reblock(q, far, (10, 10, 11))
    assert_same(layout, reblock(q, k, (10, 10, 11)))
    assert torch.equal(
        kernels.sparse_attention(far, far, far, layout), kernels.sparse_attention(k, k, k, layout)
    )


def test_text_before_the_video_and_grouped_heads_change_no_order():
    q, k = tokens(5 + 128 + 3, heads=4, head_dim=24)
    k = k[:, :, :2]
    layout = reblock(q, k, (2, 8, 8), video_start=5)
    assert_same(layout, reblock(q[:, 5:], k[:, 5:].repeat_interleave(2, 2), (2, 8, 8)))
    assert layout.video_start == 5
