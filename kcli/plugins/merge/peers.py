"""Other merges. All write into the case's output, so that none gains from a buffer that stays in cache."""

import math
from typing import Any

import torch
from torch import Tensor

from kcli.api import Inputs, Provider, Unsupported, require_one_of

_SIDES = ("prefix", "suffix")
_VECTOR_BYTES = 16
_MAX_THREADS = 1024


def _require_plain(**inputs: Any) -> Inputs:
    if not all(value.is_contiguous() for value in inputs.values() if isinstance(value, Tensor)):
        raise Unsupported("it takes only some strides")
    if any(inputs[f"{side}_output"].isnan().any() for side in _SIDES):
        raise Unsupported("it multiplies an empty side's NaN by 0")
    if inputs["output_lse"] is inputs["prefix_lse"]:
        raise Unsupported("this call of it does not promise to merge LSEs in place")
    return inputs


def _prepare_vllm_cuda(**inputs: Any) -> Inputs:
    side = inputs["prefix_output"]
    if side.shape[2] * side.itemsize % _VECTOR_BYTES:
        raise Unsupported(f"a head is not a multiple of {_VECTOR_BYTES} bytes")
    return _require_plain(**inputs)


def _vllm_cuda(**inputs: Any) -> None:
    from vllm._custom_ops import merge_attn_states

    merge_attn_states(**inputs)


def _vllm_triton(**inputs: Any) -> None:
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    merge_attn_states(**inputs)


def require_flashinfer_state(output: Tensor) -> None:
    heads, head_dim = output.shape[-2:]
    require_one_of("the dtype", output.dtype, (torch.float16, torch.bfloat16))
    require_one_of("the head size", head_dim, (64, 128, 256, 512))
    if heads * min(head_dim * output.itemsize // _VECTOR_BYTES, 32) > _MAX_THREADS:
        raise Unsupported(f"a token's heads need over {_MAX_THREADS} threads")


def as_flashinfer_lse(lse: Tensor, log_base: float = 1.0) -> Tensor:
    """[..., H, T] as [T, ..., H] in base 2, with −inf for an empty state."""
    return (lse.masked_fill(lse.isinf(), -math.inf) * (log_base / math.log(2))).movedim(-1, 0).contiguous()


def _prepare_flashinfer(prefill_tokens_with_context: int | None, **inputs: Any) -> Inputs:
    from flashinfer.cascade import get_cascade_module

    if prefill_tokens_with_context is not None or inputs["output_scale"] is not None:
        raise Unsupported("it has no token cut-off and no fp8 output")
    require_flashinfer_state(_require_plain(**inputs)["output"])
    sides = [(inputs[f"{side}_output"], as_flashinfer_lse(inputs[f"{side}_lse"])) for side in _SIDES]
    # The public function only allocates the two outputs, and passes them to this.
    return {
        "merge": get_cascade_module().merge_state,
        "arguments": (*sides[0], *sides[1], inputs["output"]),
        "lse": torch.full_like(sides[0][1], math.nan),
    }


def _flashinfer(merge: Any, arguments: tuple[Tensor, ...], lse: Tensor) -> Tensor:
    merge(*arguments, lse)
    return lse


def _finish_flashinfer(lse: Tensor, inputs: Inputs) -> None:
    inputs["output_lse"].copy_(lse.T * math.log(2))


def _prepare_add(output: Tensor, prefix_output: Tensor, suffix_output: Tensor, **rest: Any) -> Inputs:
    if rest["prefill_tokens_with_context"] is not None or rest["output_scale"] is not None:
        raise Unsupported("it would move more bytes than the merge")
    return {"input": prefix_output, "other": suffix_output, "out": output}


VLLM_TRITON = Provider(_vllm_triton, _require_plain, requires="vllm", gpu_only=True)
VLLM_CUDA = Provider(_vllm_cuda, _prepare_vllm_cuda, requires="vllm", gpu_only=True)
FLASHINFER = Provider(
    _flashinfer,
    _prepare_flashinfer,
    note="LSEs in its own layout and base, whose conversion is not timed",
    requires="flashinfer",
    gpu_only=True,
    finish=_finish_flashinfer,
)
ADD = Provider(torch.add, _prepare_add, note="adds the two outputs, and moves no LSEs", floor=True)
