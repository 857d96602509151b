"""Choosing `paged_attention`'s kernel and preparing its launch.

That is done once for each layout. The numbers of tokens and sequences are no part of a layout here, since a
server changes them at every step.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcli.kernels.common.fp8 import FP8_FORMATS
from kcli.kernels.paged.cache import (
    CacheStrides,
    PackedStrides,
    cache_problem,
    capacity_of,
    compiled_page_size,
    is_contiguous_cache,
    score_scale,
)
from kcli.kernels.paged.descriptors import describe, has_aligned_rows, layout_of
from kcli.kernels.paged.gather import page_run
from kcli.kernels.paged.prefill.call import Factors, OuterStrides, Pointers, Sizes, Strides
from kcli.kernels.paged.prefill.checks import Options, Tensors, check_call, limits
from kcli.kernels.paged.prefill.config import PrefillConfig, hopper_prefill_config, prefill_config
from kcli.kernels.paged.prefill.hopper.kernel import hopper_prefill_kernel
from kcli.kernels.paged.prefill.kernel import prefill_kernel
from kcli.kernels.paged.prefill.workspace import workspace_allocator
from kcli.kernels.runtime.arguments import SMALLEST_DIVISOR
from kcli.kernels.runtime.compat import INTERPRETING, NO_FUSED_MULTIPLY_ADD, as_constants
from kcli.kernels.runtime.config import Config, configured, mma_side
from kcli.kernels.runtime.device import has_fp8_cast, is_hopper, launch_guard, sm_count
from kcli.kernels.runtime.launch import (
    Launch,
    cache_by_layout,
    compiler_options,
    layouts_of,
    packed_layouts_of,
    pdl_options,
    specialised_options,
)

_L2_BYTES = 20 << 20  # that K and V may take
_WARPGROUP_ROWS = 64
_MAX_HOPPER_HEAD_DIM = 256  # a warpgroup's registers hold no wider accumulator
_MAX_BOX_ROWS = 64  # TMA reads a whole box, also where a sequence ends inside it


class _Kernel(NamedTuple):
    launch: Launch
    new_workspace: Callable[[], Tensor]


class _Prepared(NamedTuple):
    max_tokens: int
    max_batch: int
    triton: _Kernel
    gluon: Callable[[int, int], _Kernel] | None  # for the caches at these addresses


def run(tensors: Tensors, options: Options) -> None:
    if options.batch_invariant and (tensors.q.data_ptr() % 16 or not has_aligned_rows(tensors.q)):
        # Or q's place in memory would choose the kernel.
        tensors = tensors._replace(q=tensors.q.clone(memory_format=torch.contiguous_format))
    max_tokens, max_batch, kernel, gluon = _prepare(tensors, options)
    q, k_cache, v_cache, starts, seq_lens, table, out = tensors[:7]
    tokens, batch = q.shape[0], seq_lens.shape[0]
    counts_agree = out.shape[0] == tokens and starts.shape[0] - 1 == table.shape[0] == batch
    for per_sequence in (tensors.key_mask, tensors.first_keys):
        counts_agree &= per_sequence is None or per_sequence.shape[0] == batch
    if not counts_agree or tokens > max_tokens or batch > max_batch:
        check_call(tensors, options)
    if gluon:
        k_address, v_address = k_cache.data_ptr(), v_cache.data_ptr()
        if (q.data_ptr() | k_address | v_address) % 16 == 0:
            kernel = gluon(k_address, v_address)
    with launch_guard("q", q):
        if tokens:
            kernel.launch(*tensors, kernel.new_workspace(), counts=(tokens, batch))


def _layouts(tensors: Tensors) -> list[Hashable]:
    q, k_cache, v_cache, starts, seq_lens, table, out, lse, *optional = tensors
    packed = packed_layouts_of((q, starts, seq_lens, table, out))
    return [*layouts_of((k_cache, v_cache, *optional)), *packed, lse is None]


@functools.partial(cache_by_layout, layouts=_layouts)
def _prepare(tensors: Tensors, options: Options) -> _Prepared:
    check_call(tensors, options)
    q, k_cache, v_cache = tensors[:3]
    widest = max(q.shape[2], v_cache.shape[3])
    config = _configured(prefill_config(mma_side(widest), q.itemsize, is_hopper(q.device)), tensors, options)
    # Nor may the table's width choose it in a batch-invariant call.
    page_size = (
        k_cache.shape[2] if options.batch_invariant else compiled_page_size(k_cache, tensors.block_tables)
    )
    suits_hopper = (
        is_hopper(q.device)
        and q.itemsize == 2
        and tensors.key_mask is None
        and len(k_cache) > 0
        and widest <= _MAX_HOPPER_HEAD_DIM
        and page_run(page_size, _MAX_BOX_ROWS) > 0
        and all(map(has_aligned_rows, (q, k_cache, v_cache)))
    )
    gluon = _gluon(tensors, options, config.segment_keys) if config.gluon and suits_hopper else None
    return _Prepared(*limits(q, k_cache), _triton(tensors, options, config), gluon)


def _configured(config: Config, tensors: Tensors, options: Options) -> Config:
    """A batch-invariant call takes no stored winner, or its bits would depend on a file."""
    q, v_cache = tensors.q, tensors.v_cache
    problem = cache_problem(q, v_cache, compiled_page_size(v_cache, tensors.block_tables))
    device = None if options.batch_invariant else q.device
    return configured(config, device, **problem, key_mask=tensors.key_mask is not None)


def _triton(tensors: Tensors, options: Options, config: PrefillConfig) -> _Kernel:
    device = tensors.q.device
    sizes = _sizes(tensors, options, config.block_m, config.block_n, config.segment_keys)
    ctas = sm_count(device) * config.ctas_per_sm
    arguments = compiler_options(config) | _arguments(tensors, options, sizes)
    return _Kernel(
        Launch(prefill_kernel, (ctas,), Pointers, **arguments), workspace_allocator(ctas, sizes, device)
    )


def _gluon(tensors: Tensors, options: Options, segment_keys: int) -> Callable[[int, int], _Kernel]:
    device = tensors.q.device
    block_d, block_dv = (max(mma_side(cache.shape[3]), 64) for cache in tensors[1:3])
    ctas, is_fp8 = sm_count(device), tensors.k_cache.itemsize == 1
    # DeepSeek's size. Padded to 256, it would waste a quarter of Q·Kᵀ.
    qk_columns = 192 if 128 < tensors.q.shape[2] <= 192 and not is_fp8 else block_d
    config = _configured(hopper_prefill_config(max(qk_columns, block_dv), is_fp8), tensors, options)
    sizes = _sizes(tensors, options, 2 * _WARPGROUP_ROWS, config.block_n, segment_keys)
    sizes = sizes._replace(
        block_d=block_d,
        block_dv=block_dv,
        qk_columns=qk_columns,
        block_batch=32,  # the scheduler is one warp
        part_rows=_WARPGROUP_ROWS,
        page_run=page_run(sizes.page_size, _MAX_BOX_ROWS),
    )
    arguments = specialised_options(warpgroups=4 if is_fp8 else 3) | _arguments(tensors, options, sizes)
    arguments["CONFIG"] = as_constants(config)
    k_layout, v_layout = layout_of(tensors.k_cache), layout_of(tensors.v_cache)

    @functools.lru_cache(maxsize=1024)  # a model has caches for each layer
    def at(k_address: int, v_address: int) -> _Kernel:
        caches = {
            "k_cache": describe(k_address, k_layout, sizes.page_run, block_d, padding="zero"),
            "v_cache": describe(v_address, v_layout, sizes.page_run, block_dv, padding="nan"),
        }
        launch = Launch(hopper_prefill_kernel, (ctas,), Pointers, **caches, **arguments)
        return _Kernel(launch, workspace_allocator(ctas, sizes, device))

    return at


def _sizes(tensors: Tensors, options: Options, block_m: int, block_n: int, segment_keys: int) -> Sizes:
    q, k_cache, v_cache = tensors[:3]
    (_, kv_heads, _, head_dim), v_head_dim = k_cache.shape, v_cache.shape[3]
    page_size = compiled_page_size(k_cache, tensors.block_tables)
    scale = score_scale(head_dim, options.scale, options.k_factor)
    has_positive_factor = options.softcap is not None or (k_cache.itemsize > 1 and scale >= SMALLEST_DIVISOR)
    return Sizes(
        kv_heads=kv_heads,
        group=q.shape[1] // kv_heads,
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        page_size=page_size,
        block_m=block_m,
        block_n=block_n,
        block_d=mma_side(head_dim),
        block_dv=mma_side(v_head_dim),
        qk_columns=mma_side(head_dim),
        block_batch=64,
        part_rows=block_m,
        page_run=page_run(page_size, block_n),
        l2_tiles=_L2_BYTES // (block_n * (head_dim + v_head_dim) * k_cache.itemsize),
        segment_tiles=segment_keys // block_n if options.batch_invariant else 0,
        causal=options.causal,
        defers_scale=has_positive_factor and tensors.alibi_slopes is None,
        approximates_tanh=q.itemsize == 2 and not INTERPRETING,
        fp8=FP8_FORMATS.get(k_cache.dtype),
        has_fp8_cast=has_fp8_cast(q.device),
        k_strides=_constant_strides(k_cache, tensors.block_tables),
        v_strides=_constant_strides(v_cache, tensors.block_tables),
    )


def _constant_strides(cache: Tensor, table: Tensor) -> CacheStrides:
    strides = CacheStrides(*cache.stride())
    return strides._replace(page=0, head=0) if is_contiguous_cache(table) else strides


def _outer_strides(cache: Tensor, table: Tensor) -> OuterStrides:
    return OuterStrides(*cache.stride()[:2]) if is_contiguous_cache(table) else OuterStrides(None, None)


def _arguments(tensors: Tensors, options: Options, sizes: Sizes) -> dict[str, Any]:
    """Those that both kernels take."""
    table, mask = tensors.block_tables, tensors.key_mask
    return {
        "pages": len(tensors.k_cache),
        "capacity": capacity_of(tensors.v_cache, table, mask),
        "window_left": options.window_left,
        "stride_table_batch": table.stride(0),
        "stride_mask_batch": None if mask is None else mask.stride(0),
        "strides": Strides(
            q=PackedStrides(*tensors.q.stride()),
            out=PackedStrides(*tensors.out.stride()),
            k=_outer_strides(tensors.k_cache, table),
            v=_outer_strides(tensors.v_cache, table),
            starts=tensors.cu_seqlens_q.stride(0),
            lens=tensors.seq_lens.stride(0),
            table_page=table.stride(1),
            slopes=None if tensors.alibi_slopes is None else tensors.alibi_slopes.stride(0),
            sinks=None if tensors.sinks is None else tensors.sinks.stride(0),
            mask_key=None if mask is None else mask.stride(1),
            first_keys=None if tensors.first_keys is None else tensors.first_keys.stride(0),
        ),
        "factors": Factors(
            score_scale(sizes.head_dim, options.scale, options.k_factor),
            options.v_factor or 1.0,
            options.softcap,
        ),
        "SIZES": as_constants(sizes),
        **pdl_options(tensors.q.device),
        # The compiler may fuse each inlined copy of a function differently.
        **(NO_FUSED_MULTIPLY_ADD if options.batch_invariant else {}),
    }
