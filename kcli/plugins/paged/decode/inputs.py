"""Drawing a decoding case's tensors, and cutting a large case down to what is checked."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from kcli.api import Inputs, Part, to_torch
from kcli.plugins.common import GRAIN, all_sliced
from kcli.plugins.paged.decode.case import Case, sequence_lengths

_SPARE_PAGES = 2
_FP8_RANGES = {"k": 6.1, "v": 4.3}  # what the largest fp8 value stands for; no scale is a power of two
_WHOLE_CHECK_ELEMENTS = {"cuda": 1 << 28, "cpu": 1 << 23}


def inputs(case: Case, device: torch.device) -> Inputs:
    return with_options(case, draw_tensors(case, sequence_lengths(case).to(device))) | {
        "interface": case.interface
    }


def with_options(case: Case, tensors: dict[str, Tensor]) -> Inputs:
    device = tensors["q"].device
    options: Inputs = {"scale": case.scale, "return_lse": case.return_lse}
    options |= {"window_left": case.window_left, "softcap": case.softcap}
    options |= dict.fromkeys(("alibi_slopes", "sinks", "k_scale", "v_scale"))
    if case.alibi:
        tensors["alibi_slopes"] = torch.logspace(-8 / case.heads, -8, case.heads, base=2, device=device)
    if case.sinks:  # each about as heavy as all of a sequence's keys together
        tensors["sinks"] = torch.randn(case.heads, device=device) + math.log(case.kv_len)
    if case.kv_dtype:
        for name in "kv":
            tensors[f"{name}_cache"], options[f"{name}_scale"] = quantised(
                tensors[f"{name}_cache"], case.kv_dtype, name
            )
    if case.append:
        tensors |= {name: _take_new_tokens(case, tensors, name, options[f"{name}_scale"]) for name in "kv"}
    if case.bad_pages:
        spoil_pages(tensors["block_tables"], len(tensors["k_cache"]))
    if case.out:
        tensors["out"] = tensors["q"].new_zeros((*tensors["q"].shape[:-1], case.value_dim))
    return options | laid_out(tensors, case.layout)


def quantised(cache: Tensor, kv_dtype: str, name: str) -> tuple[Tensor, float]:
    """The cache of "k" or "v" in fp8, and its scale."""
    fp8, largest = to_torch(kv_dtype), _FP8_RANGES[name]
    scale = largest / torch.finfo(fp8).max
    return (cache.clamp(-largest, largest).float() / scale).to(fp8), scale


def _take_new_tokens(case: Case, tensors: dict[str, Tensor], name: str, scale: float | None) -> Tensor:
    q, cache, seq_lens = tensors["q"], tensors[f"{name}_cache"], tensors["seq_lens"]
    position = seq_lens[:, None] + torch.arange(-case.new_tokens, 0, device=q.device)
    sequence, token = (position >= 0).nonzero().T
    position = position[sequence, token]
    page, slot = tensors["block_tables"][sequence, position // case.page_size], position % case.page_size
    new = q.new_full((case.batch, case.new_tokens, case.key_heads, cache.shape[3]), math.nan)
    new[sequence, token] = take_from_cache(cache, page, slot, scale, q.dtype)
    return new.squeeze(1)


def take_from_cache(
    cache: Tensor, page: Tensor, slot: Tensor, scale: float | None, dtype: torch.dtype
) -> Tensor:
    """The cache is left with NaN there, so that any token that is not written back shows."""
    stored = cache[page, :, slot]
    cache[page, :, slot] = cache.new_full((), math.nan)
    return stored if scale is None else (_unrounded(stored) * scale).to(dtype)


def _unrounded(stored: Tensor) -> Tensor:
    """Values between fp8's, but far from ties, which any rounding error would flip. One channel saturates."""
    info = torch.finfo(stored.dtype)
    values = stored.float()
    values *= 1 + 0.2 * info.eps * (2 * torch.rand_like(values) - 1)
    values[..., -1] = values[..., -1].sign() * 1.5 * info.max
    return values


def spoil_pages(block_tables: Tensor, pages: int) -> None:
    """Every fifth entry in use is just past the cache, and every seventh just before it."""
    block_tables[:, 1::5].masked_fill_(block_tables[:, 1::5] >= 0, pages)
    block_tables[:, 3::7] = -1


def draw_tensors(case: Case, seq_lens: Tensor, queries: Tensor | None = None) -> dict[str, Tensor]:
    """Pages are shuffled, the table is padded with −1, and every slot without a visible token holds NaN.

    With each sequence's number of `queries`, q is packed.
    """
    dtype, device, page_size = to_torch(case.dtype), seq_lens.device, case.page_size
    width = math.ceil(case.kv_len / page_size)
    position = torch.arange(width * page_size, device=device).view(width, page_size)
    holds_token = position < seq_lens[:, None, None]  # [B, width, S]
    in_use = holds_token[..., 0]
    pages = int(in_use.sum()) + _SPARE_PAGES
    page_ids = torch.randperm(pages, device=device)[_SPARE_PAGES:]
    block_tables = torch.full_like(in_use, -1, dtype=torch.int32).masked_scatter(in_use, page_ids.int())

    rows = (len(seq_lens), case.new_tokens) if queries is None else (int(queries.sum()), 1)
    q = torch.randn(*rows, case.heads, case.head_dim, dtype=dtype, device=device)
    k_cache, v_cache = (
        torch.randn(pages, case.key_heads, page_size, size, dtype=dtype, device=device)
        for size in (case.head_dim, case.value_dim)
    )
    if case.pattern == "peaked":
        q *= 6
    if case.pattern == "planted":
        # Each head listens to one of the first channels, in which the keys carry a bonus for its score.
        channels = min(case.heads, math.ceil(case.head_dim / 2))
        listens = one_hot(torch.arange(case.heads, device=device) % channels, channels)
        q[..., :channels] = listens * 2 / (case.scale or case.head_dim**-0.5)
        dominant = _dominant_keys(position, seq_lens, channels)[in_use]
        k_cache[page_ids, :, :, :channels] = dominant[:, None].to(dtype) * (math.log(case.kv_len) + 1) / 2
    if case.window_left is not None:
        first_positions = seq_lens - (case.new_tokens if queries is None else queries)
        holds_token = holds_token & (position >= first_positions[:, None, None] - case.window_left)
    empty = torch.ones(pages, page_size, dtype=torch.bool, device=device)
    empty[page_ids] = ~holds_token[in_use]
    for cache in (k_cache, v_cache):
        cache.masked_fill_(empty[:, None, :, None], math.nan)

    return {
        "q": q.squeeze(1),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "seq_lens": seq_lens.int(),
        "block_tables": block_tables,
    }


def _dominant_keys(position: Tensor, seq_lens: Tensor, channels: int) -> Tensor:
    """[B, width, S, channels]: both ends in all channels; boundaries dealt out, so that each weighs much."""
    on_boundary = ((position + 1) % position.shape[1] <= 1) | ((position + 1) % GRAIN <= 1)
    dealt = one_hot(on_boundary.flatten().cumsum(0).view_as(position) % channels, channels).bool()
    at_end = (position == 0) | (position == seq_lens[:, None, None] - 1)
    return at_end[..., None] | (dealt & on_boundary[..., None])


def laid_out(tensors: dict[str, Tensor], layout: str) -> dict[str, Tensor]:
    if layout == "transposed-q":
        return tensors | {"q": tensors["q"].movedim(-2, 0).contiguous().movedim(0, -2)}
    if layout == "token-major":
        caches = ("k_cache", "v_cache")
        return tensors | {name: tensors[name].transpose(1, 2).contiguous().transpose(1, 2) for name in caches}
    if layout == "sliced":
        return all_sliced(tensors)
    return tensors


def part(case: Case, given: Inputs) -> Part | None:
    """The first, middle and last sequences, in the first and last KV heads."""
    limit = _WHOLE_CHECK_ELEMENTS[given["q"].device.type]
    step = limit // (case.kv_len * case.key_heads * case.head_dim)
    if step >= case.batch:
        return None

    def cover() -> Iterator[Part]:
        for sequences in torch.arange(case.batch).split(max(1, step)):
            label = f"sequences {sequences[0]} to {sequences[-1]}"
            yield _piece(case, given, label, sequences.tolist(), list(range(case.key_heads)))

    sequences, kv_heads = sorted({0, case.batch // 2, case.batch - 1}), sorted({0, case.key_heads - 1})
    chosen = _piece(case, given, f"sequences {sequences} in KV heads {kv_heads}", sequences, kv_heads)
    return dataclasses.replace(chosen, cover=cover)


def _piece(
    case: Case, given: Inputs, label: str, chosen_sequences: list[int], chosen_kv_heads: list[int]
) -> Part:
    device = given["q"].device
    sequences = torch.tensor(chosen_sequences, device=device)
    kv_heads = torch.tensor(chosen_kv_heads, device=device)
    heads = torch.arange(case.heads, device=device).view(case.key_heads, -1)[kv_heads].flatten()
    seq_lens = given["seq_lens"][sequences]
    table = given["block_tables"][sequences, : int(seq_lens.max()) // case.page_size + 1]
    in_cache = (table >= 0) & (table < len(given["k_cache"]))
    pages = table.where(in_cache, 0).reshape(-1, 1)
    piece = {
        "q": given["q"][sequences][..., heads, :],
        "k_cache": given["k_cache"][pages, kv_heads],
        "v_cache": given["v_cache"][pages, kv_heads],
        "seq_lens": seq_lens,
        "block_tables": torch.arange(table.numel(), device=device).view_as(table).where(in_cache, -1),
    }
    piece |= {name: given[name][heads] for name in ("alibi_slopes", "sinks") if given.get(name) is not None}
    piece |= {name: given[name][sequences][..., kv_heads, :] for name in "kv" if name in given}
    tokens = torch.arange(case.new_tokens, device=device)
    index = {
        "out": torch.meshgrid(sequences, *[tokens] * (case.new_tokens > 1), heads, indexing="ij"),
        "lse": (heads[:, None], (sequences[:, None] * case.new_tokens + tokens).flatten()),
    }
    return Part(label, given | piece, index)
