"""Decoding behind a prefix that the whole batch shares.

One sequence's few queries leave the tensor cores idle while its keys stream in. The batch's queries together
fill them, and read the prefix once. A second launch takes each sequence's own keys, and a third merges.
"""

from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from kcli.kernels.common.dependent_launch import early_launch
from kcli.kernels.merge.states import merge_into
from kcli.kernels.paged.cache import check_plain_call
from kcli.kernels.paged.decode.function import decode_into
from kcli.kernels.paged.prefix.kernel import prefix_split_kernel
from kcli.kernels.runtime.arguments import check_count, check_number
from kcli.kernels.runtime.device import ceil_div, launch_guard, next_power_of_2, processor_count
from kcli.kernels.runtime.gradients import no_backward, refuse_gradient
from kcli.kernels.runtime.launch import Launch, by_layout
from kcli.kernels.runtime.operation import outside_graphs

# A thread's share, so that one prefix program of 8 warps and two others of 4 fit a processor's 65,536.
_PREFIX_REGISTERS, _OWN_REGISTERS = 152, 104


class Tiles(NamedTuple):
    rows: int
    keys: int
    dim: int
    warps: int
    stages: int
    registers: int | None = None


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
@outside_graphs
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
    tensors, scale = (q, k_cache, v_cache, seq_lens, block_tables), None if scale is None else float(scale)
    launches, states = _prepare(tensors, check_count("prefix_len", prefix_len), scale)
    batch, heads, _ = q.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty((heads, batch), dtype=torch.float32) if return_lse else None
    if launches:
        outputs = q.new_empty((states, *q.shape), dtype=torch.float32)  # so that a result is rounded once
        lses = outputs.new_empty((states, heads, batch))
        with launch_guard("q", q):
            for launch in launches:
                launch(*tensors, outputs, lses)
        merge_into(outputs, lses, out, lse)
        refuse_gradient(no_backward("shared_prefix_decode"), tensors, (out, lse))
    else:
        decode_into(*tensors, out, lse, scale=scale)
    return out if lse is None else (out, lse)


@by_layout
def _prepare(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, prefix_len: int,
    scale: float | None,
) -> tuple[list[Launch], int]:  # fmt: skip
    """The prefix's launch and the sequences' own, unless nothing is shared; and the states they write."""
    check_plain_call(q, k_cache, v_cache, seq_lens, block_tables)
    (batch, heads, head_dim), (pages, kv_heads, page_size, _) = q.shape, k_cache.shape
    group, width = heads // kv_heads, block_tables.shape[1]
    if prefix_len % page_size:
        raise ValueError(f"prefix_len is {prefix_len}, but must be a multiple of the page size, {page_size}")
    if prefix_len > width * page_size:
        raise ValueError(f"prefix_len is {prefix_len}, but block_tables holds {width * page_size} tokens")
    scale = head_dim**-0.5 if scale is None else check_number("scale", scale)
    launches: list[Launch] = []
    states = 0
    if prefix_len == 0 or batch <= 1:
        return launches, states

    for in_prefix in (True, False):
        sequences, rows = (1, batch * group) if in_prefix else (batch, group)
        keys = prefix_len if in_prefix else width * page_size - prefix_len
        tiles = (_prefix_tiles if in_prefix else _own_tiles)(rows, head_dim, q.itemsize)
        row_blocks = ceil_div(rows, tiles.rows)
        # Enough to fill the GPU, while each has two tiles or more.
        room = processor_count(q.device) * (1 if in_prefix else 2)
        splits = max(1, min(room // (sequences * kv_heads * row_blocks), ceil_div(keys, tiles.keys) // 2))
        launch = Launch(
            prefix_split_kernel, (sequences * kv_heads, splits, row_blocks),
            scale=scale, batch=batch, pages=pages, table_width=width,
            prefix_pages=prefix_len // page_size, first_state=states,
            q_strides=q.stride(), k_strides=k_cache.stride(), v_strides=v_cache.stride(),
            stride_lens=seq_lens.stride(0), stride_table_batch=block_tables.stride(0),
            stride_table_page=block_tables.stride(1),
            KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PAGE_SIZE=page_size, IN_PREFIX=in_prefix,
            BLOCK_ROWS=tiles.rows, BLOCK_KEYS=tiles.keys, BLOCK_DIM=tiles.dim,
            num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers, **early_launch(q.device),
        )  # fmt: skip
        launches.append(launch)
        states += splits
    return launches, states


def _prefix_tiles(rows: int, head_dim: int, itemsize: int) -> Tiles:
    rows, dim = max(16, next_power_of_2(rows)), max(16, next_power_of_2(head_dim))
    rows_in_16_kib = 16384 // (dim * itemsize)
    keys = min(rows_in_16_kib, 64)
    if itemsize == 4:
        return Tiles(min(rows, rows_in_16_kib, 64), min(keys, 32), dim, warps=4, stages=3)
    rows = min(rows, 2 * rows_in_16_kib, 128)
    if rows < 128:
        return Tiles(rows, keys, dim, warps=4, stages=5 if dim <= 128 else 3)  # within sm_86's 99 KB
    return Tiles(rows, keys, dim, warps=8, stages=5, registers=_PREFIX_REGISTERS)


def _own_tiles(rows: int, head_dim: int, itemsize: int) -> Tiles:
    dim = max(16, next_power_of_2(head_dim))
    rows_in_8_kib = max(16, 8192 // (dim * itemsize))
    rows = min(max(16, next_power_of_2(rows)), rows_in_8_kib, 64)
    capped = rows == 16 and dim in (64, 128) and itemsize == 2  # others would spill
    return Tiles(
        rows, min(rows_in_8_kib, 128), dim, 4, 5 if itemsize == 2 else 3, _OWN_REGISTERS if capped else None
    )
