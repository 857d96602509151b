"""A step of generation: one kernel appends to the cache, and the forward pass then computes one row.

Only the GPU knows the lengths, so the launches are those of a full cache. To them every sequence is
left-padded to that length: its last rows then lie in the same place, and they skip the padding's tiles.
"""

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.mta.layer.forward import last_row
from kcli.kernels.mta.layer.heads import Strides, load_rows, open_head, store_rows
from kcli.kernels.mta.layer.operands import Operands, Weights
from kcli.kernels.mta.layer.softmax import empty_stats
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.integers import next_power_of_2
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options
from kcli.kernels.runtime.operation import operation


@triton.jit(do_not_specialize=["capacity"])
def count_token_kernel(
    lengths_ptr: tl.tensor,
    documents_ptr: tl.tensor,
    capacity: tl.tensor,
    CONTEXT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds 1 to a sequence's length, and describes its last rows as `documents_table` would."""
    sequence, rows = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_ROWS)
    length, last_rows = CONTEXT + capacity, capacity - 1 + rows
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    tokens = tl.atomic_add(lengths_ptr + sequence, 1, sem="relaxed") + 1
    first_key = length - tl.minimum(tokens, capacity)
    pointers = documents_ptr + (sequence * length + last_rows) * 2
    is_padding = last_rows < first_key
    tl.store(pointers, tl.where(is_padding, last_rows + 1, first_key), mask=rows <= CONTEXT)
    tl.store(pointers + 1, tl.where(is_padding, last_rows + 1, length), mask=rows <= CONTEXT)


@triton.jit(do_not_specialize=["capacity"])
def append_token_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    q_cache_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    lengths_ptr: tl.tensor,  # which count the new token
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    q_cache_strides: Strides,
    kv_cache_strides: Strides,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CONTEXT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    plane, rows, dims, one = (
        tl.program_id(0),
        tl.arange(0, BLOCK_ROWS),
        tl.arange(0, BLOCK_DIM),
        tl.arange(0, 1),
    )
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    position = tl.load(lengths_ptr + plane // HEADS) - 1
    queries = open_head(q_cache_ptr, q_cache_strides, plane, HEADS)
    query = load_rows(open_head(q_ptr, q_strides, plane, HEADS), one, 1, dims, HEAD_DIM)
    query = tl.where(position < capacity, query, float("nan"))  # a graph's replay cannot raise
    moved = tl.where(
        rows[:, None] < CONTEXT, load_rows(queries, rows + 1, CONTEXT + 1, dims, HEAD_DIM), query
    )
    tl.debug_barrier()  # the rows move up in place
    store_rows(queries, rows, CONTEXT + 1, dims, HEAD_DIM, moved, ADD=False)
    if plane % GROUP == 0:
        for index in tl.static_range(2):
            new = open_head((k_ptr, v_ptr)[index], (k_strides, v_strides)[index], plane, HEADS, GROUP)
            cache = open_head((k_cache_ptr, v_cache_ptr)[index], kv_cache_strides, plane, HEADS, GROUP)
            vector = load_rows(new, one, 1, dims, HEAD_DIM)
            store_rows(cache, position + one, capacity, dims, HEAD_DIM, vector, ADD=False)


@operation("mta_step", "out", caches=("q_cache", "k_cache", "v_cache", "lengths", "documents"))
def step(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_cache: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    documents: Tensor,
    pre_conv: Tensor | None,
    pre_mix: Tensor | None,
    post_conv: Tensor | None,
    post_mix: Tensor | None,
    scale: float,
) -> None:
    weights = Weights(pre_conv, pre_mix, post_conv, post_mix).contiguous()
    with launch_guard("q", q):
        count, append = _prepare((q, k, v, q_cache, k_cache), None)
        count(lengths, documents)
        append(q, k, v, q_cache, k_cache, v_cache, lengths)
        operands = Operands(q_cache, k_cache, v_cache, empty_stats(q_cache), weights, documents, scale)
        last_row(operands, out, documents.shape[1])


@cache_by_layout
def _prepare(tensors: tuple[Tensor, ...], _: None) -> tuple[Launch, Launch]:
    q, k, _v, q_cache, k_cache = tensors
    batch, heads, rows, head_dim = q_cache.shape
    names = "q_strides", "k_strides", "v_strides", "q_cache_strides", "kv_cache_strides"
    sizes = {"capacity": k_cache.shape[2], "CONTEXT": rows - 1, "BLOCK_ROWS": next_power_of_2(rows)}
    shared = sizes | compiler_options() | pdl_options(q.device)
    return Launch(count_token_kernel, (batch,), num_warps=1, **shared), Launch(
        append_token_kernel,
        (batch * heads,),
        **{name: Strides(*tensor.stride()) for name, tensor in zip(names, tensors, strict=True)},
        HEADS=heads,
        GROUP=heads // k.shape[1],
        HEAD_DIM=head_dim,
        BLOCK_DIM=next_power_of_2(head_dim),
        **shared,
    )
