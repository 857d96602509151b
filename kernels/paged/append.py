"""`append_kv` and `write_kv`: the public calls, and their operations."""

from torch import Tensor

from kcli.kernels.paged.cache import (
    Scale,
    check_new_tokens,
    split_scale,
)
from kcli.kernels.paged.scatter import Options, Tensors, check_write, prepare_append, prepare_write
from kcli.kernels.runtime.arguments import FLOAT_DTYPES, check_tensor
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.integers import next_power_of_2
from kcli.kernels.runtime.operation import operation


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Write each sequence's new keys and values where `paged_decode` will look for them.

    k and v are [B, Hkv, D], or [B, T, Hkv, D] for T new tokens, which `seq_lens` already counts.
    docs/serving.md describes the arguments.
    """
    if not isinstance(k, Tensor):
        check_new_tokens("k", k)
    k_factor, k_scale = split_scale("k_scale", k_scale)
    v_factor, v_scale = split_scale("v_scale", v_scale)
    _append(
        k,
        v,
        k_cache,
        v_cache,
        seq_lens,
        block_tables,
        k_scale,
        v_scale,
        k_factor=k_factor,
        v_factor=v_factor,
    )


@operation("append_kv", caches=("k_cache", "v_cache"))
def _append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_factor: float | None,
    v_factor: float | None,
) -> None:
    tensors = Tensors(k, v, k_cache, v_cache, seq_lens, block_tables, k_scale, v_scale)
    rows = k.shape[:-2].numel()
    launch = prepare_append(tensors, Options(k_factor, v_factor, rows))
    with launch_guard("k", k):
        launch(*tensors, counts=(rows,))


def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Write token t of k and v, [tokens, Hkv, D], at `slots[t]` = page · S + slot, if that is in the cache.

    docs/serving.md describes the arguments.
    """
    if not isinstance(k, Tensor) or k.ndim != 3:
        check_tensor("k", k, ("tokens", "heads", "head_dim"), FLOAT_DTYPES)
    k_factor, k_scale = split_scale("k_scale", k_scale)
    v_factor, v_scale = split_scale("v_scale", v_scale)
    _write(k, v, k_cache, v_cache, slots, k_scale, v_scale, k_factor=k_factor, v_factor=v_factor)


@operation("write_kv", caches=("k_cache", "v_cache"))
def _write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_factor: float | None,
    v_factor: float | None,
) -> None:
    tensors, rows = Tensors(k, v, k_cache, v_cache, slots, None, k_scale, v_scale), k.shape[0]
    # Rounded up, so that a server's changing steps need only a few launches prepared.
    options = Options(k_factor, v_factor, next_power_of_2(rows))
    launch = prepare_write(tensors, options)
    if not v.shape[0] == slots.shape[0] == rows:
        check_write(tensors, options)
    with launch_guard("k", k):
        launch(*tensors, counts=(rows,))
