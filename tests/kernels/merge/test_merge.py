import math
import random
import re

import pytest
import torch

from kcli import references
from kcli.correctness.closeness import STRICT
from kcli.correctness.tensors import equal_bits
from kcli.kernels import merge_attn_states, merge_states, paged_decode
from kcli.kernels.merge.pair import merge_pair_kernel
from kcli.plugins.merge.case import State
from kcli.plugins.merge.inputs import draw_states
from kcli.references.merge import merge_pair
from tests.kernels.paged import support as decoding
from tests.support import DEVICE, DTYPES, assert_right, compare, scrambled, upcast

SIDES = ("prefix_output", "prefix_lse", "suffix_output", "suffix_lse")
E4M3 = torch.float8_e4m3fn


def states(count, tokens=9, heads=3, head_dim=16, dtype=torch.float16, empty="none"):
    outputs, lses = draw_states(count, State(tokens, heads, head_dim, "fp32", empty), DEVICE)
    return outputs.to(dtype), lses


def sides(*shape, **options):
    outputs, lses = states(2, *shape, **options)
    return dict(zip(SIDES, (outputs[0], lses[0], outputs[1], lses[1]), strict=True))


def buffers(inputs, dtype=None):
    return {
        "output": torch.full_like(inputs["prefix_output"], math.nan, dtype=dtype),
        "output_lse": torch.full_like(inputs["prefix_lse"], math.nan),
    }


def merged(inputs, **options):
    written = buffers(inputs, E4M3 if "output_scale" in options else None)
    assert merge_attn_states(**written, **inputs, **options) is None
    return tuple(written.values())


def merged_as_states(inputs):
    outputs, lses = (torch.stack([inputs[name] for name in SIDES[first::2]]) for first in (0, 1))
    return merge_states(outputs, lses)


both_merges = pytest.mark.parametrize("merge", [merged, merged_as_states])


def assert_matches_reference(results, inputs, **options):
    exact = {name: upcast(tensor) for name, tensor in inputs.items()}
    assert_right(results, *(merge_pair(**x, **options) for x in (exact, inputs)))


def assert_same_bits(results, expected):
    assert all(equal_bits(a, b) for a, b in zip(results, expected, strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(8))
def test_random_pairs_and_strides(seed, dtype):
    rng = random.Random(seed)
    tokens, heads = rng.randint(1, 20), rng.randint(1, 9)
    head_dim = rng.randint(2100, 4200) if seed == 0 else rng.randint(1, 300)
    inputs = sides(tokens, heads, head_dim, dtype, empty="garbage")
    given = {name: scrambled(tensor, rng) for name, tensor in (inputs | buffers(inputs)).items()}
    if side := rng.choice((None, "prefix", "suffix")):
        given |= {"output": given[f"{side}_output"], "output_lse": given[f"{side}_lse"]}
    cut = rng.choice((None, rng.randint(0, tokens + 1)))
    merge_attn_states(**given, prefill_tokens_with_context=cut)
    assert_matches_reference((given["output"], given["output_lse"]), inputs, prefill_tokens_with_context=cut)
    assert all(equal_bits(given[name], inputs[name]) for name in SIDES if not name.startswith(str(side)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(8))
def test_random_states_and_strides(seed, dtype):
    rng = random.Random(seed)
    count = (1, 2, 3, 16, 17, 32, 33, 70)[seed]
    head_dim = rng.randint(2100, 4200) if count == 3 else rng.randint(1, 100)
    outputs, lses = states(count, rng.randint(1, 5), rng.randint(1, 4), head_dim, dtype, "garbage")
    base2 = rng.random() < 0.5
    assert_right(
        merge_states(scrambled(outputs, rng), scrambled(lses, rng), base2=base2),
        references.merge_states(upcast(outputs), upcast(lses), base2=base2),
        references.merge_states(outputs, lses, base2=base2),
    )


@both_merges
@pytest.mark.parametrize("mark", [math.inf, -math.inf])
@pytest.mark.parametrize(("empty", "real"), [("prefix", "suffix"), ("suffix", "prefix")])
def test_an_empty_side_full_of_nan_leaves_exactly_the_other(merge, mark, empty, real):
    inputs = sides(dtype=torch.float32)
    inputs[f"{empty}_lse"].fill_(mark)
    inputs[f"{empty}_output"].fill_(math.nan)
    inputs[f"{real}_lse"].fill_(0.3)
    assert_same_bits(merge(inputs), (inputs[f"{real}_output"], inputs[f"{real}_lse"]))


@both_merges
def test_two_empty_sides_make_an_empty_state_that_merges_on(merge):
    inputs, real = sides(), sides()
    for name, value in zip(SIDES, (math.nan, math.inf, math.inf, -math.inf), strict=True):
        inputs[name].fill_(value)
    out, lse = merge(inputs)
    assert (out == 0).all()
    assert lse.isneginf().all()
    again = merge(real | {"prefix_output": out, "prefix_lse": lse})
    assert_same_bits(again, (real["suffix_output"], real["suffix_lse"]))


@both_merges
def test_weights_of_one_and_three(merge):
    inputs = sides(dtype=torch.float32)
    for name, value in zip(SIDES, (8, 500, 4, 500 + math.log(3)), strict=True):
        inputs[name].fill_(value)
    out, lse = merge(inputs)
    torch.testing.assert_close(out, torch.full_like(out, 5), rtol=1e-5, atol=0)
    torch.testing.assert_close(lse, torch.full_like(lse, 500 + math.log(4)))


@both_merges
def test_a_nan_lse_is_not_taken_for_an_empty_side(merge):
    inputs = sides()
    inputs["prefix_lse"][1, 2] = math.nan
    out, lse = merge(inputs)
    assert lse.isnan().nonzero().tolist() == [[1, 2]]
    assert out.isnan().all(-1).nonzero().tolist() == [[2, 1]]


@pytest.mark.parametrize("way", ["pair", "states", "states in base 2"])
def test_two_parts_of_a_decode_merge_into_the_whole(way):
    whole = decoding.make([3136], 2, 1, 16, 64, torch.float32)
    parts = [
        paged_decode(**whole | {"block_tables": table}, return_lse=True)
        for table in whole["block_tables"].split(3072 // 64, dim=1)
    ]
    if way == "pair":
        out, lse = merged(dict(zip(SIDES, parts[0] + parts[1], strict=True)))
    else:
        unit = math.log(2) if way == "states in base 2" else 1
        outputs, lses = map(torch.stack, zip(*parts, strict=True))
        out, lse = merge_states(outputs, lses / unit, base2=unit != 1)
        lse = lse * unit
    decoding.assert_matches_reference((out, lse), whole)


@pytest.mark.parametrize("lse_name", ["prefix_lse", "suffix_lse", "output_lse"])
def test_a_transposed_lse_and_sliced_outputs_act_as_contiguous_copies(lse_name):
    inputs = sides(20, 4, 32)
    given = inputs | buffers(inputs)
    given[lse_name] = given[lse_name].T.contiguous().T
    given["prefix_output"] = given["prefix_output"].repeat(1, 3, 1)[:, 4:8]
    given["suffix_output"] = given["suffix_output"].repeat(1, 1, 2)[..., 32:]
    wide = given["output"].repeat(1, 2, 2)
    merge_attn_states(**given | {"output": wide[:, :4, :32]})
    assert_same_bits((wide[:, :4, :32], given["output_lse"]), merged(inputs))
    assert wide[:, 4:].isnan().all()
    assert wide[..., 32:].isnan().all()


def test_the_output_lse_is_optional():
    inputs = sides()
    output = buffers(inputs)["output"]
    merge_attn_states(output, *inputs.values())
    assert torch.equal(output, merged(inputs)[0])


@pytest.mark.parametrize("cut", [0, 1, 5, 9, 2**40])
def test_tokens_past_the_cut_off_take_the_suffix(cut):
    inputs = sides()
    out, lse = merged(inputs)
    out[cut:], lse[:, cut:] = inputs["suffix_output"][cut:], inputs["suffix_lse"][:, cut:]
    inputs["prefix_output"][cut:] = inputs["prefix_lse"][:, cut:] = math.nan
    assert_same_bits(merged(inputs, prefill_tokens_with_context=cut), (out, lse))


@pytest.mark.parametrize("mark", [math.inf, -math.inf, math.nan])
def test_past_the_cut_off_even_an_empty_suffix_is_copied_as_vllm_does(mark):
    inputs = sides()
    inputs["suffix_lse"][:, 4:] = mark
    suffix = inputs["suffix_output"][4:], inputs["suffix_lse"][:, 4:]
    for out, lse in (
        merged(inputs, prefill_tokens_with_context=4),
        merge_pair(**inputs, prefill_tokens_with_context=4),
    ):
        assert_same_bits((out[4:], lse[:, 4:]), suffix)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_ring_of_states_adds_up_in_an_fp32_output(dtype):
    outputs, lses = states(6, dtype=dtype, empty="tenth")
    results = []
    for merge in (merge_attn_states, references.merge_attn_states):
        out, lse = torch.empty_like(outputs[0], dtype=torch.float32), torch.empty_like(lses[0])
        merge(out, outputs[0], lses[0], outputs[1], lses[1], lse)
        for state in zip(outputs[2:], lses[2:], strict=True):
            merge(out, out, lse, *state, lse)
        results.append((out, lse))
    truth = references.merge_states(outputs.double(), lses.double())
    for result in results:
        assert_right(result, truth, references.merge_states(outputs.float(), lses))


def test_fp8_rounds_as_pytorch_does_and_saturates():
    exact = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = torch.tensor([449, 464, 1e9, math.inf])
    values = torch.cat([exact[1:], ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), beyond])
    values = torch.cat([values, -values, torch.tensor([0, math.nan])]).to(DEVICE)
    inputs = sides(1, 1, len(values), torch.float32)
    inputs["suffix_output"][:] = values / 4
    out, _ = merged(inputs, prefill_tokens_with_context=0, output_scale=torch.tensor(0.25, device=DEVICE))
    expected = values.clamp(-448, 448).to(E4M3).float()
    torch.testing.assert_close(out.flatten().float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_output_with_strides_and_empty_sides(dtype):
    inputs, scale = sides(11, 5, 24, dtype, empty="garbage"), torch.tensor([[0.004]], device=DEVICE)
    output = buffers(inputs, E4M3)["output"].repeat(1, 1, 2)[..., ::2]
    merge_attn_states(output, **inputs, output_scale=scale)
    truth, _ = merge_pair(*map(upcast, inputs.values()), output_scale=upcast(scale))
    assert truth.max() == 448
    compare("output", output, truth, merge_pair(**inputs, output_scale=scale)[0], STRICT)


@pytest.mark.parametrize("shape", [(2, 0, 3, 8), (2, 4, 0, 8), (2, 4, 3, 0), (0, 4, 3, 8)])
def test_sizes_of_zero(shape):
    count, tokens, heads, _ = shape
    outputs, lses = torch.randn(shape, device=DEVICE), torch.randn(count, heads, tokens, device=DEVICE)
    expected = references.merge_states(outputs, lses)
    torch.testing.assert_close(merge_states(outputs, lses), expected)
    if count:
        inputs = dict(zip(SIDES, (outputs[0], lses[0], outputs[1], lses[1]), strict=True))
        torch.testing.assert_close(merged(inputs), expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("prefix_output", lambda t: t[0], "prefix_output has shape [3, 16], but must be [tokens, heads,"),
        ("prefix_output", lambda t: t.double(), "prefix_output has dtype torch.float64"),
        ("suffix_output", lambda t: t[1:], "suffix_output has shape [8, 3, 16], but must be [9, 3, 16]"),
        ("suffix_output", lambda t: t.float(), "suffix_output has dtype torch.float32"),
        ("suffix_output", lambda t: t.to("meta"), "suffix_output is on meta"),
        ("prefix_lse", lambda t: t.T, "prefix_lse has shape [9, 3], but must be [3, 9]"),
        ("prefix_lse", lambda t: t.to("meta"), "prefix_lse is on meta"),
        ("suffix_lse", lambda t: t.half(), "suffix_lse has dtype torch.float16, but must be torch.float32"),
        ("suffix_lse", lambda t: None, "suffix_lse is a NoneType"),
        ("output", lambda t: t[..., 1:], "output has shape [9, 3, 15]"),
        ("output", lambda t: t.bfloat16(), "output has dtype torch.bfloat16"),
        ("output", lambda t: t.to(E4M3), "which needs an output_scale"),
        ("output", lambda t: t[:1].expand_as(t), "output is an expanded view"),
        ("output_lse", lambda t: t.T, "output_lse has shape [9, 3]"),
        ("output_lse", lambda t: t[:1].expand_as(t), "output_lse is an expanded view"),
        ("output_scale", lambda _: torch.ones(1, device=DEVICE), "output_scale needs torch.float8_e4m3fn"),
        ("prefill_tokens_with_context", lambda _: -1, "prefill_tokens_with_context is -1"),
        ("prefill_tokens_with_context", lambda _: 2.5, "prefill_tokens_with_context is a float"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(name, change, message):
    inputs = sides()
    written = buffers(inputs)
    given = inputs | written
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        merge_attn_states(**given | {name: change(given.get(name))})
    assert all(buffer.isnan().all() for buffer in written.values())


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (0.5, "output_scale is a float, but must be a tensor"),
        (torch.ones(2), "output_scale has shape [2], but must be [1]"),
        (torch.ones(1, device="meta"), "output_scale is on meta"),
    ],
)
def test_a_bad_scale_is_named(scale, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        merged(sides(), output_scale=scale)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda outputs, lses: (list(outputs), lses), "outputs is a list"),
        (lambda outputs, lses: (outputs[0], lses), "outputs has shape [9, 3, 16], but must be [states,"),
        (lambda outputs, lses: (outputs, lses.mT), "lses has shape [4, 9, 3], but must be [4, 3, 9]"),
        (lambda outputs, lses: (outputs, lses.half()), "lses has dtype torch.float16"),
        (lambda outputs, lses: (outputs, lses.to("meta")), "lses is on meta"),
    ],
)
def test_bad_states_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        merge_states(*change(*states(4)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "head_dim"), [(4001, 192), (4001, 33), (300, 5000)])
def test_in_place_has_the_bits_of_out_of_place(tokens, head_dim, dtype):
    inputs = sides(tokens, 16, head_dim, dtype, empty="tenth")
    expected = merged(inputs)
    for _ in range(50):
        out, lse = inputs["prefix_output"].clone(), inputs["prefix_lse"].clone()
        merge_attn_states(out, out, lse, inputs["suffix_output"], inputs["suffix_lse"], lse)
        assert_same_bits((out, lse), expected)


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    tokens, last = 1_048_580, sides(10, 32, 128)
    outputs = torch.empty(2, tokens, 32, 128, dtype=torch.float16, device=DEVICE)
    lses = torch.zeros(2, 32, tokens, device=DEVICE)
    for side in (0, 1):
        outputs[side, -10:], lses[side, :, -10:] = (last[name] for name in SIDES[2 * side : 2 * side + 2])
    out, lse = merge_states(outputs, lses)
    assert_same_bits((out[-10:], lse[:, -10:]), merged_as_states(last))
    out[-10:] = lse[:, -10:] = math.nan
    merge_attn_states(out, outputs[0], lses[0], outputs[1], lses[1], lse)
    assert_same_bits((out[-10:], lse[:, -10:]), merged(last))


@pytest.mark.gpu
def test_changing_token_counts_stop_compiling():
    cache, counts = merge_pair_kernel.device_caches[0][0], []
    for tokens in [1, 16, *range(2, 200)]:
        merged(sides(tokens, 4, 80), prefill_tokens_with_context=tokens // 2)
        counts.append(len(cache))
    assert counts[-1] == counts[20] <= counts[0] + 4
