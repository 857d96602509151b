"""The mask that all layers of a step share, in the kernels' terms.

transformers keeps keys as [B, Hkv, L, D]. To the kernels that is a contiguous cache: a page for each row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from kcli.integrations.transformers.pattern import Pattern, read_pattern, refuse
from kcli.kernels.runtime.compat import assert_on_device

_USED_AS_TENSOR = "a model that works on the attention mask itself"
_PACKED_WITH_CACHE = "kcli does not support packed position_ids with a cache: pass use_cache=False"


@dataclass
class Mask:
    sizes: tuple[int, int, int]  # B, T and L
    causal: bool
    window_left: int | None
    cu_seqlens_q: Tensor | None  # None where each row decodes one token
    seq_lens: Tensor
    block_tables: Tensor
    key_mask: Tensor | None = None
    first_keys: Tensor | None = None
    may_be_packed: bool = False  # unknown to transformers, which does not look where there is a cache

    def refuse_unnoticed_packing(self, position_ids: Tensor | None) -> None:
        """Only the layers get the positions. The first one checks them, since that waits for the GPU."""
        if self.may_be_packed and position_ids is not None and position_ids.ndim == 2:
            self.may_be_packed = False
            is_one_sequence = (position_ids.diff() > 0).all()
            if is_tracing(position_ids):
                assert_on_device(is_one_sequence, _PACKED_WITH_CACHE)
            elif not is_one_sequence:
                raise NotImplementedError(_PACKED_WITH_CACHE)

    def moved_to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {
            name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)
        }
        return replace(self, **moved)

    # For a static cache, `generate` makes the mask early, and passes it on as if it were a tensor.
    ndim = 4

    def contiguous(self) -> Self:
        return self

    def __radd__(self, other: Any) -> NoReturn:
        refuse(_USED_AS_TENSOR)

    __add__ = __getitem__ = __radd__

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"{_USED_AS_TENSOR} (it asks for `{name}`)", AttributeError)  # as `hasattr` expects


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | Mask | None,
    device: torch.device,
    **unused: Any,
) -> Mask:
    """The offsets are the positions of the first query and key. `attention_mask` begins at position 0."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    pattern, sizes = read_pattern(mask_function), (batch_size, q_length, kv_length)
    # A static cache has unused keys after the last query's.
    length = q_offset + (q_length - kv_offset) if pattern.causal else kv_length
    mask = unpadded_mask(pattern, sizes, length, device)
    if pattern.sequence_ids is not None:
        return _packed(mask, pattern.sequence_ids)
    if attention_mask is None:
        return replace(mask, may_be_packed=pattern.causal and q_length > 1)
    if attention_mask.ndim != 2:
        refuse(f"a {attention_mask.ndim}-D attention mask")
    return _padded(mask, pad(attention_mask, (-kv_offset, kv_offset + kv_length - attention_mask.shape[1])))


def unpadded_mask(
    pattern: Pattern, sizes: tuple[int, int, int], length: int | Tensor, device: torch.device
) -> Mask:
    if pattern.window is not None and not pattern.causal:
        refuse("a sliding window that is not causal")
    batch, queries, _ = sizes
    rows = torch.arange(batch + 1, dtype=torch.int32, device=device)
    return Mask(
        sizes,
        pattern.causal,
        window_left=None if pattern.window is None else pattern.window - 1,
        cu_seqlens_q=None if queries == 1 else rows * queries,
        seq_lens=rows.new_zeros(batch).add_(length),
        block_tables=rows[:batch, None],
    )


def _padded(mask: Mask, key_mask: Tensor) -> Mask:
    if mask.cu_seqlens_q is None:
        return replace(mask, key_mask=key_mask)
    first_keys = key_mask.to(torch.uint8).argmax(1)
    keys = torch.arange(key_mask.shape[1], device=key_mask.device)
    has_gaps = (~key_mask & (keys >= first_keys[:, None]) & (keys < mask.seq_lens[:, None])).any()
    # Padding on the left alone needs no key mask, and so can run on the faster kernel.
    return replace(
        mask, first_keys=first_keys, key_mask=key_mask if is_tracing(key_mask) or has_gaps else None
    )


def _packed(mask: Mask, sequence_ids: Tensor) -> Mask:
    """Each sequence of a row sees its own range of that row's page."""
    batch, length = sequence_ids.shape
    is_first = sequence_ids.diff(prepend=sequence_ids[:, :1] - 1) != 0
    starts = pad(is_first.flatten().nonzero()[:, 0], (0, 1), value=batch * length)
    rows = starts[:-1] // length
    return replace(
        mask,
        cu_seqlens_q=starts,
        seq_lens=starts[1:] - rows * length,
        block_tables=rows[:, None],
        first_keys=starts[:-1] - rows * length,
    )
