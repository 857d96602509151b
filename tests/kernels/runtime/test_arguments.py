"""Scales and caps that are NaN, infinite or nearly 0: refused as numbers, and harmless in tensors."""

import math

import pytest
import torch

from kcli import kernels, references
from tests.kernels.merge.test_merge import merge_pair, merged, sides
from tests.kernels.paged import support as decoding
from tests.kernels.paged.mla import support as latent
from tests.kernels.paged.prefill.support import make as make_mix
from tests.kernels.paged.test_append import check as check_append
from tests.kernels.paged.test_append import make_append
from tests.support import DEVICE

E4M3 = torch.float8_e4m3fn
UNUSABLE = [0.0, 1e-40, math.nan, math.inf]


def sparse(scale):
    q = torch.randn(1, 64, 1, 64, device=DEVICE)
    order = torch.arange(64, device=DEVICE).view(1, 1, 64)
    kernels.sparse_attention(q, q, q, kernels.BlockLayout(*4 * [order]), scale=scale)


CALLS = {
    "paged_decode": lambda scale: kernels.paged_decode(**decoding.make([20]), scale=scale),
    "paged_attention": lambda scale: kernels.paged_attention(**make_mix([(2, 20)]), scale=scale),
    "mla_decode": lambda scale: kernels.mla_decode(**latent.make([20]) | {"scale": scale}),
    "shared prefix": lambda scale: kernels.shared_prefix_decode(
        **decoding.make([20, 30]), prefix_len=16, scale=scale
    ),
    "no prefix": lambda scale: kernels.shared_prefix_decode(**decoding.make([20]), prefix_len=0, scale=scale),
    "ColossalAI": lambda scale: kernels.flash_decoding_attention(
        *decoding.make([20]).values(), 16, sm_scale=scale, kv_group_num=2
    ),
    "sparse": sparse,
    "mta_attention": lambda scale: kernels.mta_attention(
        *torch.ones(3, 1, 1, 2, 8, device=DEVICE), scale=scale
    ),
}


@pytest.mark.parametrize("scale", [math.nan, math.inf, -math.inf, 1e39])
@pytest.mark.parametrize("call", CALLS)
def test_a_scale_that_fp32_cannot_hold_is_refused(call, scale):
    with pytest.raises(ValueError, match=r"scale is .*, but must be finite"):
        CALLS[call](scale)


def test_a_compiled_call_refuses_it_too():
    torch.compiler.reset()
    compiled = torch.compile(kernels.paged_decode, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="scale is nan"):
        compiled(**decoding.make([20]), scale=math.nan)


@pytest.mark.parametrize("value", [*UNUSABLE, 1e39, -1.0])
@pytest.mark.parametrize("name", ["k_scale", "v_scale", "softcap"])
def test_a_divisor_that_is_a_number_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} is"):
        kernels.paged_decode(**decoding.make([20], cache_dtype=E4M3), **{name: value})
    if name != "softcap":
        with pytest.raises(ValueError, match=f"{name} is"):
            kernels.append_kv(**make_append([20], cache_dtype=E4M3), **{name: value})


@pytest.mark.parametrize("value", UNUSABLE)
@pytest.mark.parametrize("cache_dtype", decoding.FP8_DTYPES)
def test_an_unusable_scale_tensor_stores_and_reads_zeros(cache_dtype, value):
    inputs = make_append([1], page_size=1, cache_dtype=cache_dtype)
    inputs["k"][..., ::2] = 0
    scales = dict.fromkeys(("k_scale", "v_scale"), torch.tensor([value], device=DEVICE))
    check_append(inputs, **scales)
    assert not inputs["k_cache"].float().any() and not inputs["v_cache"].float().any()
    for decode in (kernels.paged_decode, references.paged_decode):
        out, lse = decode(**decoding.make([20], cache_dtype=cache_dtype), **scales, return_lse=True)
        assert not out.any()
        torch.testing.assert_close(lse, torch.full_like(lse, math.log(20)))


@pytest.mark.parametrize("value", UNUSABLE)
def test_an_unusable_output_scale_gives_zeros(value):
    inputs, scale = sides(empty="garbage"), torch.tensor([value], device=DEVICE)
    assert not merged(inputs, output_scale=scale)[0].float().any()
    assert not merge_pair(**inputs, output_scale=scale)[0].any()
