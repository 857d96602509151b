"""Checking `paged_attention`'s arguments, choosing its kernel and preparing the launch.

That is done once for each layout. The numbers of tokens and sequences are no part of it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcli.kernels.common.fp8 import FP8_FORMATS
from kcli.kernels.paged.cache import (
    CacheStrides,
    PackedStrides,
    check_caches,
    check_heads,
    check_options,
    check_tables,
)
from kcli.kernels.paged.gather import page_run
from kcli.kernels.paged.prefill.call import Factors, Sizes, Strides
from kcli.kernels.paged.prefill.config import hopper_config, prefill_config
from kcli.kernels.paged.prefill.hopper.descriptors import describer, has_aligned_rows
from kcli.kernels.paged.prefill.hopper.kernel import hopper_prefill_kernel
from kcli.kernels.paged.prefill.kernel import prefill_kernel
from kcli.kernels.paged.prefill.call import Pointers
from kcli.kernels.paged.prefill.workspace import MAX_COUNT, workspace_floats
from kcli.kernels.paged.scheduler import MAX_LENGTH
from kcli.kernels.runtime.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    SMALLEST_DIVISOR,
    check_number,
    check_tensor,
    check_writable,
)
from kcli.kernels.runtime.compat import as_constants
from kcli.kernels.runtime.config import mma_side
from kcli.kernels.runtime.device import has_fp8_cast, is_hopper, launch_guard, sm_count
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options

_L2_BYTES = 20 << 20  # that K and V may take
_WARPGROUP_ROWS = 64
_MAX_ROWS = 1 << 27  # tokens · heads. Even in items of 16 rows, their tickets fit a counter


class Tensors(NamedTuple):
    """In the order of `Pointers`."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    block_tables: Tensor
    out: Tensor
    lse: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None


class Options(NamedTuple):
    causal: bool
    scale: float | None
    window_left: int | None
    softcap: float | None
    k_factor: float | None
    v_factor: float | None


def run(tensors: Tensors, options: Options) -> None:
    launches = _prepare(tensors, options)
    q, k_cache, v_cache, starts, seq_lens, table, out = tensors[:7]
    tokens, batch = q.shape[0], seq_lens.shape[0]
    fits = tokens <= launches.max_tokens and batch <= launches.max_batch
    if not (fits and out.shape[0] == tokens and starts.shape[0] - 1 == table.shape[0] == batch):
        _check(tensors, options)
    with launch_guard("q", q):
        if tokens == 0:
            return
        if launches.hopper:
            k_address, v_address = k_cache.data_ptr(), v_cache.data_ptr()
            if (q.data_ptr() | k_address | v_address) % 16 == 0:
                launch, new_workspace = launches.hopper
                caches = launches.describe_k(k_address), launches.describe_v(v_address)
                launch(*tensors, new_workspace(), others=(tokens, batch, *caches))
                return
        launch, new_workspace = launches.triton
        launch(*tensors, new_workspace(), others=(tokens, batch))


_Prepared = tuple[Launch, Callable[[], Tensor]]


class _Launches(NamedTuple):
    max_tokens: int
    max_batch: int
    triton: _Prepared
    hopper: _Prepared | None = None
    describe_k: Any = None
    describe_v: Any = None


@functools.partial(cache_by_layout, free_axes={"q": 0, "cu_seqlens_q": 0, "seq_lens": 0, "block_tables": 0, "out": 0, "lse": 1})
def _prepare(tensors: Tensors, options: Options) -> _Launches:
    _check(tensors, options)
    q, k_cache, v_cache = tensors[:3]
    pages, kv_heads, page_size, head_dim = k_cache.shape
    scale = head_dim**-0.5 if options.scale is None else check_number("scale", options.scale)
    scale = check_number("scale · k_scale", scale * (options.k_factor or 1))
    fp8 = FP8_FORMATS.get(k_cache.dtype)
    is_plain = options.softcap is None and tensors.alibi_slopes is None and fp8 is None

    lab = hopper_config(128, False)

    def prepared(kernel: Any, ctas: int, block_m: int, block_n: int, block_d: int, part_rows: int, **rest: Any) -> tuple[_Prepared, Sizes]:
        sizes = Sizes(
            kv_heads=kv_heads,
            group=q.shape[1] // kv_heads,
            head_dim=head_dim,
            page_size=page_size,
            block_m=block_m,
            block_n=block_n,
            block_d=block_d,
            block_batch=64,
            part_rows=part_rows,
            page_run=page_run(page_size, block_n),
            l2_tiles=(lab.l2 << 20) // (2 * block_n * head_dim * k_cache.itemsize),
            share=lab.share / 100, look=lab.look, mem=lab.mem / 100,
            causal=options.causal,
            defers_scale=is_plain and scale >= SMALLEST_DIVISOR,
            fp8=fp8,
            has_fp8_cast=has_fp8_cast(q.device),
            k_strides=CacheStrides(*k_cache.stride()),
            v_strides=CacheStrides(*v_cache.stride()),
        )
        launch = Launch(
            kernel,
            (ctas,),
            Pointers,
            pages=pages,
            capacity=min(tensors.block_tables.shape[1] * page_size, MAX_LENGTH.value),
            window_left=options.window_left,
            stride_table_batch=tensors.block_tables.stride(0),
            strides=_strides(tensors),
            factors=Factors(scale, options.v_factor or 1.0, options.softcap),
            SIZES=as_constants(sizes),
            **rest,
            **pdl_options(q.device),
        )
        floats = workspace_floats(ctas, sizes)
        return (launch, functools.partial(torch.empty, floats, dtype=torch.float32, device=q.device)), sizes

    sms, block_d = sm_count(q.device), mma_side(head_dim)
    config = prefill_config(block_d, q.itemsize, is_hopper(q.device))
    plain, _ = prepared(prefill_kernel, sms * config.ctas_per_sm, config.block_m, config.block_n, block_d, config.block_m, **compiler_options(config))
    launches = _Launches(*_limits(q, k_cache), plain)
    if not (config.gluon and _suits_hopper(q, k_cache, v_cache)):
        return launches
    block_d = max(block_d, 64)
    tuned = hopper_config(block_d, fp8 is not None)
    hopper, sizes = prepared(hopper_prefill_kernel, sms, 2 * _WARPGROUP_ROWS, tuned.block_n, block_d, _WARPGROUP_ROWS, CONFIG=as_constants(tuned), num_warps=4, maxnreg=128 if fp8 else 168, **compiler_options())
    return launches._replace(hopper=hopper, describe_k=describer(k_cache, sizes, "zero"), describe_v=describer(v_cache, sizes, "nan"))


def _suits_hopper(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> bool:
    has_runs = len(k_cache) > 0 and page_run(k_cache.shape[2], 64) > 0
    return is_hopper(q.device) and q.itemsize == 2 and has_runs and all(map(has_aligned_rows, (q, k_cache, v_cache)))


def _strides(tensors: Tensors) -> Strides:
    return Strides(
        q=PackedStrides(*tensors.q.stride()),
        out=PackedStrides(*tensors.out.stride()),
        starts=tensors.cu_seqlens_q.stride(0),
        lens=tensors.seq_lens.stride(0),
        table_page=tensors.block_tables.stride(1),
        slopes=None if tensors.alibi_slopes is None else tensors.alibi_slopes.stride(0),
        sinks=None if tensors.sinks is None else tensors.sinks.stride(0),
    )


def _limits(q: Tensor, k_cache: Tensor) -> tuple[int, int]:
    """The most tokens and sequences."""
    return _MAX_ROWS // q.shape[1], MAX_COUNT // 4 // k_cache.shape[1]


def _check(tensors: Tensors, options: Options) -> None:
    q, k_cache, v_cache, starts, seq_lens = tensors[:5]
    check_tensor("q", q, ("tokens", "heads", "head_dim"), FLOAT_DTYPES)
    check_caches(q, k_cache, v_cache)
    check_heads(q, v_cache)
    check_tensor("seq_lens", seq_lens, ("batch",), INDEX_DTYPES, q.device)
    check_tables(len(seq_lens), seq_lens, tensors.block_tables, q.device)
    check_tensor("cu_seqlens_q", starts, (len(seq_lens) + 1,), INDEX_DTYPES, q.device)
    check_tensor("out", tensors.out, q.shape, (q.dtype,), q.device)
    check_writable("out", tensors.out)
    check_options(tensors, options)
    for name, given in (("window_left", options.window_left), ("alibi_slopes", tensors.alibi_slopes)):
        if given is not None and not options.causal:
            raise ValueError(f"{name} cannot go with causal=False")
    max_tokens, max_batch = _limits(q, k_cache)
    if len(q) > max_tokens:
        raise ValueError(f"q has {len(q)} tokens, but with {q.shape[1]} heads it may have at most {max_tokens}")
    if len(seq_lens) > max_batch:
        raise ValueError(f"seq_lens has {len(seq_lens)} sequences, but may have at most {max_batch}")
