"""`mta_attention` against its reference."""

import itertools
from random import Random

import pytest
import torch
from torch.nn import functional as F

from kcli import references
from kcli.kernels import MTAAttention, mta_attention
from kcli.kernels.mta.layer import bands, mix
from kcli.kernels.mta.layer.config import band_config
from kcli.kernels.mta.layer.function import MAX_CONV_SIZE
from kcli.plugins.mta.layer.case import WEIGHTS
from tests.kernels.mta.layer.support import check, exactly, forward_and_backward, make, on_a_gpu
from tests.support import DEVICE, assert_right, scrambled

SUBSETS = [names for count in range(5) for names in itertools.combinations(WEIGHTS, count)]


@pytest.mark.parametrize("on", SUBSETS, ids="+".join)
def test_any_of_the_weights_may_be_left_out(workspace, on):
    check(make(333 if DEVICE.type == "cuda" else 3, on=on))


@pytest.mark.parametrize("seed", [*range(3), *map(on_a_gpu, range(3, 16))])
def test_random_shapes_strides_and_bands(workspace, seed):
    random, large = Random(seed), DEVICE.type == "cuda"
    length, kv_heads = random.randint(1, 900 if large else 8), random.randint(1, 5 if large else 2)
    workspace(random.choice([0, 1 << 22]), random.randint(30, 300) if large else random.randint(3, 6))
    heads = kv_heads * random.randint(1, 4 if large else 2)
    # One head's mix is a single number, where the 16-bit reference's error is no yardstick: it may be near 0.
    dtypes = ["fp32"] if heads == 1 else ["fp16", "fp32", "bf16"][: 2 + large]
    on = [name for name in WEIGHTS if random.random() < 0.8]
    conv_size = random.randint(1, 7 if large else 3), 2 * random.randint(0, 10) + 1
    tensors = make(
        length, heads, kv_heads=kv_heads,
        batch=random.randint(1, 3 if large else 1), head_dim=random.randint(1, 130),
        queries=random.choice([length, random.randint(min(2 * conv_size[0] - 1, length), length)]),
        on=on, conv_size=conv_size, dtype=random.choice(dtypes),
    )  # fmt: skip
    incoming = scrambled(torch.randn_like(tensors["q"]), random)
    check(
        {name: scrambled(x, random) for name, x in tensors.items()}, incoming, scale=random.uniform(-0.3, 0.3)
    )


@pytest.mark.parametrize(
    ("length", "queries", "min_rows"),
    [(5, 5, 2), (259, 6, 3), on_a_gpu(1000, 1000, 100), on_a_gpu(700, 300, 7)],
)
def test_bands_add_up_to_the_whole(workspace, length, queries, min_rows):
    workspace(0, min_rows)
    assert len(bands.plan_bands(1, 2, queries, length, 2, 2).groups[0].bands) > 1
    check(make(length, kv_heads=1, queries=queries, dtype="fp32"))


def test_sequences_go_in_groups_that_fit(workspace):
    workspace(2 * 5 * 2 * bands.Band(1, 1, 0, 0, 2, 2).size, 64)  # two sequences in five fp16 buffers
    assert [group[0].sequences for _, group in bands.plan_bands(3, 1, 2, 2, 2, 10).groups] == [2, 1]
    check(make(2, 1, batch=3))


def test_the_two_convolutions_may_differ_in_size():
    check(make(4, 1, conv_size=(3, 1)) | {"post_conv": make(1, 1, conv_size=(1, 5))["post_conv"]})


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "head_dim", "dtype"), [(128, 256, "bf16"), (64, 256, "fp32")])
def test_the_most_heads_and_the_largest(heads, head_dim, dtype):
    if torch.cuda.get_device_properties(DEVICE).shared_memory_per_block_optin < 200 << 10:
        pytest.skip("the mixes of so many heads need more shared memory")
    check(make(150, heads, head_dim=head_dim, dtype=dtype))


@pytest.mark.gpu
def test_the_largest_convolution():
    check(make(300, 8, conv_size=MAX_CONV_SIZE))


@pytest.mark.parametrize("frozen", [WEIGHTS, ("k", "pre_conv", "post_mix")])
def test_frozen_tensors_leave_the_others_gradients_alone(frozen):
    tensors = make(3, 1)
    _, *wanted = forward_and_backward(mta_attention, tensors, incoming := torch.randn_like(tensors["q"]))
    for name, tensor in tensors.items():
        tensor.requires_grad_(name not in frozen)
    mta_attention(**tensors).backward(incoming)
    for (name, tensor), grad in zip(tensors.items(), wanted, strict=True):
        assert tensor.grad is None if name in frozen else torch.equal(tensor.grad, grad)


@pytest.mark.parametrize("empty", [(slice(0),), (slice(None), slice(None), slice(0))])
def test_nothing_in_gives_nothing_out_and_zero_gradients(empty):
    tensors = make(4)
    tensors |= {name: tensors[name][empty] for name in "qkv"}
    out, *grads = forward_and_backward(mta_attention, tensors, tensors["q"])
    assert out.shape == tensors["q"].shape
    assert all(map(torch.equal, grads, map(torch.zeros_like, tensors.values())))


@pytest.mark.parametrize(
    ("length", "heads", "size"), [(6, 2, (2, 3)), on_a_gpu(5, 16, (6, 11)), on_a_gpu(5000, 16, (6, 11))]
)
def test_a_short_q_gives_the_last_row_of_the_full_pass(length, heads, size):
    tensors = make(length, heads, conv_size=size)
    step = mta_attention(**tensors | {"q": tensors["q"][:, :, -(2 * size[0] - 1) :]})
    wanted = (references.mta_attention(**given) for given in (exactly(tensors), tensors))
    assert_right([step[:, :, -1]], *([out[:, :, -1]] for out in wanted))


@pytest.mark.parametrize("length", [1 << 16, 1 << 18])
def test_the_workspace_grows_linearly(length):
    for queries, rows in ((11, 11), (length, band_config().min_rows + 10)):
        assert bands.plan_bands(1, 16, queries, length, 10, 10).buffer_size <= 16 * rows * length


@pytest.mark.gpu
def test_a_long_sequence_trains_in_little_memory():
    tensors = make(32768, 16, head_dim=96, conv_size=(6, 11), dtype="bf16")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = forward_and_backward(mta_attention, tensors, tensors["q"])
    assert torch.cuda.max_memory_allocated() - before < 4 << 30  # one L × L matrix would be 32 GiB
    assert all(result.isfinite().all() for result in results)
    assert all(map(torch.equal, results, forward_and_backward(mta_attention, tensors, tensors["q"])))


def test_scores_far_beyond_the_range_of_exp():
    tensors = make(4, on=("pre_mix", "post_mix"), dtype="fp32")
    exact = {name: tensor.double() for name, tensor in tensors.items()}
    wanted = references.mta_attention(**exact, scale=1e6).float()
    torch.testing.assert_close(mta_attention(**tensors, scale=1e6), wanted)


@pytest.mark.parametrize("dtype", ["fp16", on_a_gpu("bf16")])
@pytest.mark.parametrize("size", [90, 600])
@pytest.mark.parametrize("on", [(), ("pre_conv",), ("pre_mix",), WEIGHTS], ids="+".join)
def test_large_scores_are_as_exact_as_in_fused_attention(on, size, dtype):
    """With identity weights it is ordinary attention. Its scores share 2025, or 90,000: beyond fp16."""
    q, k, v = make(300 if DEVICE.type == "cuda" else 8, on=(), dtype=dtype).values()
    q[..., 0] = k[..., 0] = size
    layer = MTAAttention(2, 16, conv_size=(2, 3), gated_norm=False, device=DEVICE, dtype=q.dtype)
    weights = {name: getattr(layer, name).detach() for name in on}
    truth = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    for function in (mta_attention, references.mta_attention):
        assert (function(q, k, v, **weights) - truth).norm() < 0.01 * truth.norm()


@pytest.mark.parametrize("dtype", ["fp16", on_a_gpu("bf16")])
@pytest.mark.parametrize("on", [("pre_mix", "post_mix"), WEIGHTS], ids="+".join)
def test_what_the_scores_share_cancels_in_every_gradient(on, dtype):
    length, heads = (500, 16) if DEVICE.type == "cuda" else (7, 4)
    check(make(length, heads, on=on, pattern="offset", dtype=dtype))


@pytest.mark.parametrize(("length", "size"), [(256, (2, 3)), (257, (2, 35)), on_a_gpu(512, MAX_CONV_SIZE)])
def test_it_also_cancels_where_a_row_ends_with_its_strip(workspace, length, size):
    check(make(length, 1, on=("pre_conv",), queries=2 * size[0], conv_size=size, pattern="offset"))


@pytest.mark.parametrize(("name", "spoilt"), [("q", [3, 4, 5]), ("k", [3, 4, 5, 6, 7])])
def test_a_nan_query_or_key_leaves_earlier_rows_alone(name, spoilt):
    tensors = make(8, 1)
    tensors[name][:, :, 3, 0] = torch.nan
    assert mta_attention(**tensors).isnan().any(3)[0, 0].nonzero().flatten().tolist() == spoilt


@pytest.mark.parametrize("function", [mta_attention, references.mta_attention])
@pytest.mark.parametrize(
    ("length", "queries", "dtype", "value"),
    [
        (6, 6, "fp16", torch.nan),
        (70, 4, "fp32", torch.inf),
        on_a_gpu(700, 700, "bf16", torch.nan),
        on_a_gpu(700, 11, "bf16", -torch.inf),
    ],
)
def test_a_bad_value_spoils_only_its_channel_in_the_rows_that_see_it(function, length, queries, dtype, value):
    tensors = make(length, queries=queries, dtype=dtype, head_dim=96)
    expected = function(**tensors)
    tensors["v"][0, 1, -2, 5], expected[0, 1, -2:, 5] = value, torch.nan
    torch.testing.assert_close(function(**tensors), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("on", [(), WEIGHTS], ids="+".join)
@pytest.mark.parametrize("name", ["q", "k", "v", "incoming"])
def test_a_nan_leaves_the_gradients_alone_that_do_not_depend_on_it(workspace, name, on):
    length, place = (700, 345) if DEVICE.type == "cuda" else (7, 3)
    workspace(0, 200)
    tensors, context = make(length, 1, on=on), 2 if on else 0
    incoming = torch.randn_like(tensors["q"])
    _, *clean = forward_and_backward(mta_attention, tensors, incoming)
    (tensors | {"incoming": incoming})[name][0, 0, place, 0] = torch.nan
    _, *grads = forward_and_backward(mta_attention, tensors, incoming)
    earlier, later = slice(place - context), slice(place + context + 1, None)
    assert grads[0][:, :, place].isnan().any()
    assert torch.equal(grads[0][:, :, earlier], clean[0][:, :, earlier])
    if name in ("q", "incoming"):
        assert all(torch.equal(grads[i][:, :, later], clean[i][:, :, later]) for i in range(3))


@pytest.mark.parametrize("pattern", ["flat", "offset"])
def test_several_programs_share_a_long_row(pattern):
    length = 300 if DEVICE.type == "cpu" else 3000
    assert mix.ctas_per_row(bands.Band(1, 2, 0, length - 3, length, length), DEVICE) > 1
    check(make(length, queries=3, pattern=pattern))


def zeros(*shape, dtype=torch.float16):
    return torch.zeros((), dtype=dtype, device=DEVICE).expand(shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre_conv": zeros(4, 1, 6, 10)}, "pre_conv is 10 keys wide, but that must be odd"),
        ({"post_conv": zeros(4, 1, 0, 3)}, "post_conv spans 0 queries"),
        ({"post_conv": zeros(4, 4, 3, 3)}, r"post_conv has shape \[4, 4, 3, 3\]"),
        ({"pre_conv": zeros(4, 3, 3)}, r"pre_conv has shape \[4, 3, 3\]"),
        ({"pre_mix": zeros(2, 2)}, r"pre_mix has shape \[2, 2\].*\[4, 4\]"),
        ({"post_mix": zeros(4, 4, dtype=torch.float32)}, "post_mix .*float32"),
        ({"k": zeros(1, 3, 5, 16), "v": zeros(1, 3, 5, 16)}, "k has 3 heads, which does not divide q's 4"),
        ({"v": zeros(1, 2, 5, 16)}, r"v has shape \[1, 2, 5, 16\]"),
        ({"k": zeros(1, 4, 5, 8)}, r"k has shape \[1, 4, 5, 8\]"),
        ({"q": zeros(1, 4, 6, 16)}, "q has 6 positions, but must have at most k's 5"),
        ({"q": zeros(4, 5, 16)}, r"q has shape \[4, 5, 16\]"),
        ({"q": zeros(1, 129, 5, 16)}, "129 heads"),
        ({"q": zeros(1, 65, 5, 16, dtype=torch.float32)}, "65 heads"),
        ({"q": zeros(1, 4, 5, 257)}, "head size is 257"),
        ({"k": zeros(1, 4, 1 << 21, 16), "v": zeros(1, 4, 1 << 21, 16)}, "k has 2,097,152 positions"),
        ({"pre_conv": zeros(4, 1, 17, 3)}, "pre_conv is 17 × 3, but must be at most"),
        ({"doc_ids": zeros(5, dtype=torch.int64)}, r"doc_ids has shape \[5\], but must be \[1, 5\]"),
        (
            {"doc_ids": zeros(1, 5, dtype=torch.bool)},
            "doc_ids has dtype torch.bool, but must be torch.int32 or",
        ),
        ({"doc_ids": zeros(1, 5)}, "doc_ids has dtype torch.float16"),
        ({"doc_ids": [[0] * 5]}, "doc_ids is a list, but must be a tensor"),
        ({"scale": "1"}, "scale"),
        ({"scale": float("nan")}, "scale is nan, but must be finite"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mta_attention(**make(5, 4) | change)
