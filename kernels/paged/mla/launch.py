"""Choosing `mla_decode`'s kernel and preparing its launches, once for each layout."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from kcli.kernels.common.fp8 import FP8_FORMATS
from kcli.kernels.paged.cache import (
    CacheStrides,
    cache_problem,
    capacity_of,
    compiled_page_size,
    is_contiguous_cache,
    token_count,
    token_strides,
)
from kcli.kernels.paged.descriptors import describe, has_aligned_rows, layout_of
from kcli.kernels.paged.gather import page_run
from kcli.kernels.paged.mla.call import Pointers, Sizes, Strides
from kcli.kernels.paged.mla.checks import Options, Tensors, check_call
from kcli.kernels.paged.mla.combine import mla_combine_kernel
from kcli.kernels.paged.mla.config import MlaConfig, hopper_mla_config, mla_combine_config, mla_config
from kcli.kernels.paged.mla.hopper.buffers import HALVES, SIDE
from kcli.kernels.paged.mla.hopper.kernel import hopper_mla_kernel
from kcli.kernels.paged.mla.kernel import mla_kernel
from kcli.kernels.paged.scheduler import stream_k_grid
from kcli.kernels.paged.workspace import workspace_allocator
from kcli.kernels.runtime.arguments import SMALLEST_DIVISOR, check_number
from kcli.kernels.runtime.compat import FEW_REGISTERS, as_constants
from kcli.kernels.runtime.config import Config, configured, mma_side
from kcli.kernels.runtime.device import has_fp8_cast, is_hopper, launch_guard
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import (
    Launch,
    cache_by_layout,
    compiler_options,
    pdl_options,
    specialised_options,
)

_HOPPER_LATENT_DIMS = (256, 512)
_BLOCK_BATCHES = (32, 128, 512)  # few, since each compiles a variant


class _Kernels(NamedTuple):
    attend: Callable[[int], Launch]  # for the cache at this address
    combine: Launch | None  # None if nothing is split
    new_workspace: Callable[[], Tensor | None]


def run(tensors: Tensors, options: Options) -> None:
    kernels, gluon = _prepare(tensors, options)
    address = tensors.kv_cache.data_ptr()
    if gluon and address % 16 == 0:
        kernels = gluon
    with launch_guard("q", tensors.q):
        workspace = kernels.new_workspace()
        kernels.attend(address)(*tensors, workspace)
        if kernels.combine:
            kernels.combine(*tensors, workspace)


@cache_by_layout
def _prepare(tensors: Tensors, options: Options) -> tuple[_Kernels, _Kernels | None]:
    """In plain Triton, and in Gluon if that suits the call."""
    check_call(tensors, options)
    q, cache = tensors.q, tensors.kv_cache[:, None]  # with its one KV head
    tensors = tensors._replace(kv_cache=cache)
    config = _configured(mla_config(q, cache), tensors, options)
    suits_hopper = (
        is_hopper(q.device)
        and q.itemsize == 2
        and options.latent_dim in _HOPPER_LATENT_DIMS
        and len(cache) > 0
        and page_run(compiled_page_size(cache, tensors.block_tables), SIDE.value) > 0
        and has_aligned_rows(cache)
    )
    gluon = _gluon(tensors, options, config) if config.gluon and suits_hopper else None
    return _triton(tensors, options, config), gluon


def _configured(config: Config, tensors: Tensors, options: Options) -> Config:
    q, cache = tensors.q, tensors.kv_cache
    problem = cache_problem(q, cache, compiled_page_size(cache, tensors.block_tables))
    problem |= {"tokens": token_count(q), "latent_dim": options.latent_dim}
    return configured(config, q.device, batch=next_power_of_2(len(q)), **problem)


def _triton(tensors: Tensors, options: Options, config: MlaConfig) -> _Kernels:
    sizes = _sizes(tensors, options, config.block_m, config.block_n)
    grid = _grid(tensors.q, sizes, config.sms * config.ctas_per_sm)
    arguments = _arguments(tensors, options, sizes)
    launch = Launch(mla_kernel, grid, Pointers, **arguments, **compiler_options(config))
    return _with_combine(lambda address: launch, grid, arguments, sizes, tensors, options)


def _gluon(tensors: Tensors, options: Options, config: MlaConfig) -> _Kernels:
    sizes = _sizes(tensors, options, SIDE.value, SIDE.value)
    grid, arguments = _grid(tensors.q, sizes, config.sms), _arguments(tensors, options, sizes)
    hopper = as_constants(_configured(hopper_mla_config(sizes.fp8 is not None), tensors, options))
    compiler = specialised_options(warpgroups=3) | FEW_REGISTERS | {"CONFIG": hopper}
    rows = layout_of(tensors.kv_cache)
    # With strips in place of heads, one box can hold several. They lie together only if a tile is one run.
    strips = rows[:, 0, :, : options.latent_dim].unflatten(2, (-1, SIDE.value)).transpose(1, 2)
    box_strips = strips.shape[1] // HALVES.value if sizes.page_run == SIDE.value else 1

    @functools.lru_cache(maxsize=1024)  # a model has a cache for each layer
    def at(address: int) -> Launch:
        latent = describe(address, strips, sizes.page_run, SIDE.value, "zero", box_strips)
        rotary = describe(address, rows, sizes.page_run, SIDE.value, "zero")
        return Launch(
            hopper_mla_kernel, grid, Pointers, latent=latent, rotary=rotary, **arguments, **compiler
        )

    return _with_combine(at, grid, arguments, sizes, tensors, options)


def _with_combine(
    attend: Callable[[int], Launch],
    grid: tuple[int, ...],
    arguments: dict[str, Any],
    sizes: Sizes,
    tensors: Tensors,
    options: Options,
) -> _Kernels:
    new_workspace = workspace_allocator(grid, sizes.partial_rows, sizes.block_dv, tensors.q.device)
    if grid[1] == 1:
        return _Kernels(attend, None, new_workspace)
    config = _configured(mla_combine_config(sizes.partial_rows), tensors, options)
    combine = Launch(
        mla_combine_kernel, grid, Pointers, **arguments, LOADS=config.loads, **compiler_options(config)
    )
    return _Kernels(attend, combine, new_workspace)


def _grid(q: Tensor, sizes: Sizes, ctas: int) -> tuple[int, int, int]:
    query_blocks = ceil_div(token_count(q) * sizes.group, sizes.block_m)
    return stream_k_grid(query_blocks, ctas, len(q), sizes.block_batch)


def _sizes(tensors: Tensors, options: Options, block_m: int, block_n: int) -> Sizes:
    q, cache, table = tensors.q, tensors.kv_cache, tensors.block_tables
    page_size, rotary_dim = compiled_page_size(cache, table), cache.shape[3] - options.latent_dim
    page, _, slot, dim = cache.stride()
    return Sizes(
        group=q.shape[-2],
        v_head_dim=options.latent_dim,
        rotary_dim=rotary_dim,
        page_size=page_size,
        block_m=block_m,
        partial_rows=min(next_power_of_2(token_count(q) * q.shape[-2]), block_m),
        block_n=block_n,
        block_dv=mma_side(options.latent_dim),
        block_rotary=mma_side(rotary_dim),
        block_batch=next((size for size in _BLOCK_BATCHES if size >= len(q)), _BLOCK_BATCHES[-1]),
        page_run=page_run(page_size, block_n),
        several_tokens=token_count(q) > 1,
        defers_scale=cache.itemsize > 1 and options.scale >= SMALLEST_DIVISOR,
        fp8=FP8_FORMATS.get(cache.dtype),
        has_fp8_cast=has_fp8_cast(q.device),
        cache_strides=CacheStrides(0 if is_contiguous_cache(table) else page, 0, slot, dim),
    )


def _arguments(tensors: Tensors, options: Options, sizes: Sizes) -> dict[str, Any]:
    """Those that all three kernels take."""
    q, cache, table = tensors.q, tensors.kv_cache, tensors.block_tables
    kv_factor = options.kv_factor or 1.0
    return {
        "strides": Strides(
            q=token_strides(q),
            q_rotary=token_strides(q if tensors.q_rotary is None else tensors.q_rotary),
            out=token_strides(tensors.out),
            page=cache.stride(0) if is_contiguous_cache(table) else None,
            lens=tensors.seq_lens.stride(0),
            table_page=table.stride(1),
        ),
        "scale": check_number("scale · kv_scale", check_number("scale", options.scale) * kv_factor),
        "kv_factor": kv_factor,
        "tokens": token_count(q),
        "batch": len(q),
        "pages": len(cache),
        "capacity": capacity_of(cache, table, None),
        "stride_table_batch": table.stride(0),
        "SIZES": as_constants(sizes),
        **pdl_options(q.device),
    }
