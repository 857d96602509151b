"""A case of latent decoding, and the work that it is."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from kcli.api import DType, Model, Unsupported, itemsize, require_at_least
from kcli.kernels.paged.cache import MAX_HEAD_DIM
from kcli.kernels.paged.mla.checks import MAX_ROTARY_DIM
from kcli.plugins.paged.decode import case as decode


@dataclass(frozen=True)
class Case:
    batch: Annotated[int, "Sequences."] = 64
    kv_len: Annotated[int, "Keys in the longest sequence."] = 4096
    heads: Annotated[int, "Query heads on this GPU."] = 16
    new_tokens: Annotated[int, "Queries in each sequence, as in speculative decoding."] = 1
    latent_dim: Annotated[int, "Channels that are both key and value."] = 512
    rotary_dim: Annotated[int, "Further channels of a key."] = 64
    page_size: Annotated[int, "Tokens in a page."] = 64
    dtype: Annotated[DType, "Of q, and of the cache unless it is fp8."] = "bf16"
    lengths: decode.Lengths = "equal"
    pattern: decode.Pattern = "flat"
    layout: Annotated[Literal["plain", "transposed-q", "sliced"], "How the tensors lie in memory."] = "plain"
    scale: Annotated[float | None, "Multiplies q·k; 1/√192 if left out."] = None
    return_lse: Annotated[bool, "Also return the log-sum-exp."] = False
    out: Annotated[bool, "Write into a given buffer."] = False
    kv_dtype: Annotated[Literal["e4m3", "e5m2"] | None, "Keep the cache in this fp8 format."] = None
    bad_pages: decode.BadPages = False

    def __post_init__(self) -> None:
        decode.take_exact_lengths(self, "kv_len")
        require_at_least(1, self, "latent_dim")
        require_at_least(0, self, "rotary_dim")
        if self.latent_dim > MAX_HEAD_DIM:
            raise ValueError(f"--latent-dim is {self.latent_dim}, but must be at most {MAX_HEAD_DIM}")
        if self.rotary_dim > MAX_ROTARY_DIM:
            raise ValueError(f"--rotary-dim is {self.rotary_dim}, but must be at most {MAX_ROTARY_DIM}")
        _ = self.as_decoding  # which checks the fields that they share

    @property
    def as_decoding(self) -> decode.Case:
        """Its K cache has the latent channels, and its V cache stands for the rotary ones."""
        shared = dataclasses.asdict(self)
        shared["scale"] = 192**-0.5 if self.scale is None else self.scale
        latent_dim, rotary_dim = shared.pop("latent_dim"), shared.pop("rotary_dim")
        return decode.Case(kv_heads=1, head_dim=latent_dim, v_head_dim=rotary_dim or 1, **shared)


def for_model(model: Model) -> dict[str, Any]:
    if model.latent_dim is None:
        raise Unsupported("it has no latent attention, so ask for the kernel decode")
    return {name: getattr(model, name) for name in ("heads", "latent_dim", "rotary_dim", "dtype")}


def _keys(case: Case) -> int:
    return int(decode.sequence_lengths(case.as_decoding).sum())


def bytes_moved(case: Case) -> int:
    cache = _keys(case) * (case.latent_dim + case.rotary_dim) * itemsize(case.kv_dtype or case.dtype)
    rows = case.batch * case.new_tokens * case.heads
    return cache + rows * (2 * case.latent_dim + case.rotary_dim) * itemsize(case.dtype)


def flops(case: Case) -> int:
    return 2 * _keys(case) * case.new_tokens * case.heads * (2 * case.latent_dim + case.rotary_dim)
