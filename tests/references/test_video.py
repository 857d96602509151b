import math

import pytest
import torch
from torch.nn import functional as F

from kcli import references
from kcli.plugins.video import batched, quality
from kcli.plugins.video.case import Video, draw
from kcli.references.video.reblock import layout_of

CPU = torch.device("cpu")


def test_the_hilbert_samples_check_values():
    sample = references.hilbert_midpoint_sample_indices
    assert sample((2, 2, 2), 8).tolist() == [0, 1, 3, 2, 6, 7, 5, 4]
    assert sample((3, 5, 7), 4).tolist() == [57, 17, 81, 103]
    ids = sample((21, 54, 64), 1134).tolist()
    assert (ids[:3], ids[-1], sum(ids)) == ([6914, 7044, 7300], 60872, 41192928)


def test_the_curve_through_a_cube_steps_to_a_neighbour():
    video_len = torch.stack(
        torch.unravel_index(references.hilbert_midpoint_sample_indices([8] * 3, 512), [8] * 3)
    )
    assert (video_len.diff().abs().sum(0) == 1).all()


def test_distances_between_features_are_those_between_logits():
    query, key = torch.randn(2, 1, 200, 64, dtype=torch.float64)
    factor, _ = references.landmark_direction_factors(query, key, torch.arange(200), ridge=0)
    torch.testing.assert_close((key @ factor).square().sum(-1), (key @ query.mT).square().mean(-1))


@pytest.mark.parametrize(("density", "equal_queries"), [(1, False), (0.01, True)])
def test_where_sparse_attention_is_dense_attention(density, equal_queries):
    q, k, v = torch.randn(3, 2, 290, 2, 64, dtype=torch.float64)
    q = q[:, :1].expand_as(q) if equal_queries else q
    layout = references.reblock(q, k, (3, 9, 10))
    dense = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    torch.testing.assert_close(references.sparse_attention(q, k, v, layout, density=density), dense)


def test_the_recall_of_uniform_attention_is_the_share_of_the_keys():
    q, ids = torch.zeros(1, 5 * 64 + 9, 1, 64), torch.arange(5 * 64 + 4).expand(1, 1, -1)
    blocked, tail = (2 * 64 + 9) / 329, 1
    expected = (320 * blocked + 4 * tail) / 324
    assert references.recall(q, q, layout_of(ids, ids), density=0.3).item() == pytest.approx(expected)


@pytest.mark.parametrize("blocks", [1, 3, 15, 31, 70])
def test_the_batched_build_is_the_reference(blocks):
    q, k = torch.randn(2, 1, blocks * 64 + 7, 2, 64, dtype=torch.float64)
    grid = (1, 1, blocks * 64 + 5)
    built = batched.reblock(q, k, grid, "independent", "both", "raw")
    assert all(map(torch.equal, built, references.reblock(q, k, grid)))


@pytest.mark.parametrize(
    ("pattern", "beta", "published"),
    [("objects", 0.5, [0.33, 0.43, 0.65, 0.87]), ("smooth", 1.0, [0.82, 0.90, 0.65, 0.80])],
)
def test_the_scene_gives_the_prototypes_recalls(pattern, beta, published):
    given = draw(Video((8, 24, 40), 4, dtype="fp32", pattern=pattern, beta=beta), CPU, "qk")
    video = given["q"], given["k"], given["grid"]
    fixed = quality.recall_of_fixed_orders(*video)
    trees = [quality.recall(*video, references.reblock(*video, m2_side=side)) for side in ("none", "both")]
    found = [fixed["raster recall"], fixed["Hilbert recall"], *trees]
    assert found == pytest.approx(published, abs=2 * 0.07 / math.sqrt(4))  # one head varies by 0.07
