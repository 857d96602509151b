"""A server's step, and the work that it is: some decoded tokens, followed by prompts or chunks of them."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from kcli.api import DType, Model, itemsize, require_at_least
from kcli.plugins.common import attention_fields
from kcli.plugins.paged.decode import case as decode


@dataclass(frozen=True)
class Case:
    batch: Annotated[int, "Prompts, or chunks of them."] = 4
    kv_len: Annotated[int, "Keys in the longest of those."] = 4096
    new_tokens: Annotated[
        int | tuple[int, ...] | None,
        "The most queries in each, or one count for each; all its tokens if left out.",
    ] = None
    decodes: Annotated[int, "Further sequences, of one query each."] = 0
    decode_len: Annotated[int, "Keys in the longest of those."] = 4096
    heads: Annotated[int, "Query heads."] = 32
    kv_heads: Annotated[int, "KV heads."] = 8
    head_dim: Annotated[int, "Size of a head."] = 128
    page_size: Annotated[int, "Tokens in a page."] = 16
    dtype: Annotated[DType, "Of q, and of the caches unless they are fp8."] = "fp16"
    lengths: decode.Lengths = "equal"
    pattern: decode.Pattern = "flat"
    layout: decode.Layout = "plain"
    scale: decode.Scale = None
    return_lse: Annotated[bool, "Also return the log-sum-exp."] = False
    out: Annotated[bool, "Write into a given buffer."] = False
    causal: Annotated[bool, "A query sees no later key."] = True
    window_left: decode.WindowLeft = None
    softcap: decode.Softcap = None
    alibi: decode.Alibi = False
    sinks: decode.Sinks = False
    kv_dtype: decode.KvDtype = None
    bad_pages: decode.BadPages = False
    padding: Annotated[int, "Rows at the end of q that belong to no sequence."] = 0
    write: Annotated[bool, "First write the new tokens' keys and values, with write_kv."] = False
    v_head_dim: decode.VHeadDim = None

    def __post_init__(self) -> None:
        decode.take_exact_lengths(self, "kv_len")
        require_at_least(0, self, "decodes", "padding")
        require_at_least(1, self, "kv_len", "decode_len")
        require_at_least(0 if isinstance(self.new_tokens, tuple) else 1, self, "new_tokens")
        _ = self.as_decoding  # which checks the fields that they share
        if isinstance(self.new_tokens, tuple):
            self._check_exact_queries(self.new_tokens)
        elif self.new_tokens and self.new_tokens > self.kv_len:
            raise ValueError(f"--new-tokens is {self.new_tokens}, but must be at most --kv-len {self.kv_len}")
        if not self.causal and (self.window_left is not None or self.alibi):
            raise ValueError("--window-left and --alibi cannot go with --no-causal")

    def _check_exact_queries(self, counts: tuple[int, ...]) -> None:
        if isinstance(self.lengths, str) or len(counts) != self.batch:
            raise ValueError(f"--new-tokens has {len(counts)} counts, which need as many exact --lengths")
        if not any(counts):
            raise ValueError("--new-tokens are all 0, but one must be at least 1")
        for count, length in zip(counts, self.lengths, strict=True):
            if count > length:
                raise ValueError(f"--new-tokens has {count} for a sequence whose length is {length}")

    @property
    def as_decoding(self) -> decode.Case:
        """The same sizes and options, with room for the longest sequence."""
        names = {field.name for field in dataclasses.fields(decode.Case)} - {
            "new_tokens",
            "kv_len",
            "lengths",
        }
        shared = {name: value for name, value in dataclasses.asdict(self).items() if name in names}
        return decode.Case(kv_len=max(self.kv_len, self.decode_len if self.decodes else 0), **shared)


def for_model(model: Model) -> dict[str, Any]:
    """Engines run a latent model's prompts as ordinary attention, with larger heads for K than for V."""
    if model.qk_head_dim is None:
        return attention_fields(model)
    return attention_fields(model) | {"head_dim": model.qk_head_dim, "v_head_dim": model.head_dim}


def sequences(case: Case) -> tuple[Tensor, Tensor]:
    """Each one's number of queries, and its length."""

    def lengths(batch: int, kv_len: int, kind: Any) -> Tensor:
        group = dataclasses.replace(case.as_decoding, batch=max(batch, 1), kv_len=kv_len, lengths=kind)
        return decode.sequence_lengths(group)[:batch]

    decodes = lengths(
        case.decodes, case.decode_len, case.lengths if isinstance(case.lengths, str) else "equal"
    )
    prompts = lengths(case.batch, case.kv_len, case.lengths)
    queries = decodes.clamp_max(1), prompts.minimum(torch.tensor(case.new_tokens or case.kv_len))
    return torch.cat(queries), torch.cat([decodes, prompts])


def bytes_moved(case: Case) -> int:
    queries, lengths = sequences(case)
    keys = lengths if case.window_left is None else lengths.minimum(queries + case.window_left)
    cache_bytes, new_bytes = itemsize(case.kv_dtype or case.dtype), itemsize(case.dtype)
    new_token = case.heads * new_bytes + case.write * case.kv_heads * (new_bytes + cache_bytes)
    a_channel = int(keys.sum()) * case.kv_heads * cache_bytes + int(queries.sum()) * new_token
    return a_channel * (case.head_dim + case.as_decoding.value_dim)  # K and q; V and out


def flops(case: Case) -> int:
    queries, lengths = sequences(case)
    most = int(lengths.max()) if case.window_left is None else case.window_left + 1

    def pairs_up_to(tokens: Tensor) -> Tensor:
        """Of a query and a key that it sees, among a sequence's first tokens."""
        growing = tokens.clamp_max(most)
        return growing * (growing + 1) // 2 + (tokens - growing) * most

    pairs = pairs_up_to(lengths) - pairs_up_to(lengths - queries) if case.causal else queries * lengths
    return 2 * int(pairs.sum()) * case.heads * (case.head_dim + case.as_decoding.value_dim)
