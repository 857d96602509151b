"""Decoding behind a prefix that the whole batch shares.

One sequence's few queries leave the tensor cores idle while its keys stream in. The batch's queries together
fill them, and read the prefix once. A second launch takes each sequence's own keys, and a third merges.
"""

import functools
from typing import Literal, overload

import torch
from torch import Tensor

from kcli.kernels.common.arguments import check_count
from kcli.kernels.common.launch import ceil_div, launch_guard, next_power_of_2, processor_count
from kcli.kernels.decode.attend import Problem, Tiles, attend
from kcli.kernels.decode.paged import check_arguments, decode_into, empty_states, plan
from kcli.kernels.merge.states import merge_into

# A thread's share, so that one prefix program of 8 warps and two others of 4 fit a processor's 65,536.
_PREFIX_REGISTERS, _OWN_REGISTERS = 152, 104


@overload
def shared_prefix_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, prefix_len: int, *,
    scale: float | None = None, return_lse: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def shared_prefix_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, prefix_len: int, *,
    scale: float | None = None, return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def shared_prefix_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    prefix_len: int,
    *,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`paged_decode` for sequences that share their first `prefix_len` tokens, a whole number of pages.

    Row 0 of `block_tables` names those pages; the other rows' entries for them are not read. `seq_lens`
    includes the prefix. A shorter sequence, such as a padding row of length 0, sees only that much of it.
    """
    check_arguments(q, k_cache, v_cache, seq_lens, block_tables, None)
    prefix_len = _check_prefix_len(prefix_len, k_cache.shape[2], block_tables.shape[1])
    batch, heads, _ = q.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty((heads, batch), dtype=torch.float32) if return_lse else None
    problem = Problem(q, k_cache, v_cache, seq_lens, block_tables, scale)
    if prefix_len == 0 or batch <= 1:
        decode_into(out, lse, problem)
    else:
        with launch_guard("q", q):
            prefix_tiles, prefix_splits = _plan_prefix(problem, prefix_len)
            own_tiles, own_splits = _plan_own(problem, prefix_len)
            prefix_pages = prefix_len // k_cache.shape[2]
            outputs, lses = empty_states(prefix_splits + own_splits, q)
            attend(problem, prefix_tiles, outputs[:prefix_splits], lses, prefix_pages, in_prefix=True)
            attend(problem, own_tiles, outputs[prefix_splits:], lses[prefix_splits:], prefix_pages)
            merge_into(out, lse, outputs, lses)
    return out if lse is None else (out, lse)


def _check_prefix_len(given: object, page_size: int, table_width: int) -> int:
    prefix_len = check_count("prefix_len", given)
    if prefix_len % page_size:
        raise ValueError(f"prefix_len is {prefix_len}, but must be a multiple of the page size, {page_size}")
    if prefix_len > table_width * page_size:
        raise ValueError(
            f"prefix_len is {prefix_len}, but block_tables holds {table_width * page_size} tokens"
        )
    return prefix_len


@functools.cache
def _choose_tiles(rows: int, head_dim: int, itemsize: int) -> Tiles:
    dim = max(16, next_power_of_2(head_dim))
    rows_in_16_kib = 16384 // (dim * itemsize)
    keys = min(rows_in_16_kib, 64)
    if itemsize == 4:
        return Tiles(min(max(16, rows), rows_in_16_kib, 64), min(keys, 32), dim, warps=4, stages=3)
    rows = min(max(16, rows), 2 * rows_in_16_kib, 128)
    if rows < 128:
        return Tiles(rows, keys, dim, warps=4, stages=5 if dim <= 128 else 3)  # within sm_86's 99 KB
    return Tiles(rows, keys, dim, warps=8, stages=5, registers=_PREFIX_REGISTERS)


def _plan_prefix(problem: Problem, prefix_len: int) -> tuple[Tiles, int]:
    batch, heads, head_dim = problem.q.shape
    kv_heads = problem.k_cache.shape[1]
    rows = batch * heads // kv_heads
    tiles = _choose_tiles(next_power_of_2(rows), head_dim, problem.q.element_size())
    programs = kv_heads * ceil_div(rows, tiles.rows)
    key_tiles = ceil_div(prefix_len, tiles.keys)
    return tiles, max(1, min(processor_count(problem.q.device) // programs, key_tiles // 2))


def _plan_own(problem: Problem, prefix_len: int) -> tuple[Tiles, int]:
    tiles, splits = plan(problem, skipped_keys=prefix_len)
    if tiles.rows == 16 and tiles.dim in (64, 128) and problem.q.element_size() == 2:  # others would spill
        tiles = tiles._replace(registers=_OWN_REGISTERS)
    return tiles, splits
