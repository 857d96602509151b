"""`MTACache`: what one layer keeps between the steps of generation."""

from typing import NamedTuple

import torch
from torch import Tensor

from kcli.kernels.mta.layer.documents import documents_table
from kcli.kernels.runtime.arguments import check_count, check_tensor
from kcli.kernels.runtime.device import launch_guard


class CacheTensors(NamedTuple):
    q: Tensor  # [B, H, context + 1, D]: the last queries
    k: Tensor  # [B, Hkv, capacity, D]
    v: Tensor
    lengths: Tensor  # [B]
    documents: Tensor  # [B, context + capacity, 2]; a step fills its own rows


class MTACache:
    """One layer's keys, values and last queries, for a batch of sequences of up to `capacity` tokens.

    The first call that is given it allocates its tensors, which then never move.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = check_count("capacity", capacity)
        if self.capacity == 0:
            raise ValueError("capacity is 0, but must be at least 1")
        self.tensors: CacheTensors | None = None
        self._longest = 0
        self._is_in_graph = False  # then it takes steps that the host does not count

    @property
    def lengths(self) -> Tensor:
        """The tokens of each sequence, on the device. It is empty before the first call."""
        return torch.empty(0, dtype=torch.int32) if self.tensors is None else self.tensors.lengths

    def reset(self) -> None:
        """Empty it for new prompts. A graph that was captured with it stays valid."""
        self.lengths.zero_()
        self._longest = 0

    def tensors_for(self, q: Tensor, k: Tensor, context: int) -> CacheTensors:
        (batch, heads, _, head_dim), kv_heads = q.shape, k.shape[1]
        if self.tensors is None:
            shape = batch, kv_heads, self.capacity, head_dim
            self.tensors = CacheTensors(
                q.new_zeros((batch, heads, context + 1, head_dim)),
                k.new_empty(shape),
                k.new_empty(shape),
                q.new_zeros(batch, dtype=torch.int32),
                q.new_empty((batch, context + self.capacity, 2), dtype=torch.int32),
            )
        held = self.tensors
        if held.q.shape[2] != context + 1:
            raise ValueError(
                f"the convolutions read {context} earlier queries, but the cache was made for "
                f"{held.q.shape[2] - 1}: give each layer a cache of its own"
            )
        for name, new, old in (("q", q, held.q), ("k", k, held.k)):
            shape_as_held = old.shape[0], old.shape[1], "tokens", old.shape[3]
            check_tensor(f"{name}, for this cache,", new, shape_as_held, (old.dtype,), old.device)
        return held

    def reserve(self, tokens: int) -> None:
        """Count new tokens, without making the host wait for the GPU while the count is sure."""
        if torch.compiler.is_compiling() or (
            self.lengths.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            self._is_in_graph = True
            return
        if self._is_in_graph:
            self._longest = max(self.lengths.tolist(), default=0)
        self._check_fits(self._longest + tokens)
        self._longest += tokens

    @torch.no_grad()
    def fill(self, held: CacheTensors, q: Tensor, k: Tensor, v: Tensor, doc_ids: Tensor | None) -> None:
        """Store each sequence's last document, without the padding on either side of it."""
        batch, _, length, _ = k.shape
        positions = torch.arange(length, device=k.device)
        starts, ends = positions.new_zeros((batch, 1)), positions.new_full((batch, 1), length)
        with launch_guard("q", q):
            documents = documents_table(doc_ids)
        if documents is not None:
            ends = ((documents[..., 0] <= positions) * (positions + 1)).amax(1, keepdim=True)
            starts = documents[..., 0].gather(1, (ends - 1).clamp(min=0)).minimum(ends)
        longest = int((ends - starts).max())
        self._check_fits(longest)

        def copy(target: Tensor, source: Tensor, first: Tensor) -> None:
            """What lies outside the document is never read."""
            rows = (first + torch.arange(target.shape[2], device=k.device)).clamp(0, length - 1)
            target.copy_(source.gather(2, rows[:, None, :, None].expand_as(target)))

        copy(held.q, q, ends - held.q.shape[2])
        copy(held.k[:, :, :longest], k, starts)
        copy(held.v[:, :, :longest], v, starts)
        held.lengths.copy_((ends - starts)[:, 0])
        self._longest = longest

    def _check_fits(self, tokens: int) -> None:
        if tokens > self.capacity:
            raise ValueError(
                f"a sequence would have {tokens} tokens, but the cache's capacity is {self.capacity}"
            )
