"""The MLA kernels' configs, from shapes alone. The heuristics were measured on an H100."""

from typing import Annotated, NamedTuple

from torch import Tensor

from kcli.kernels.paged.cache import token_count
from kcli.kernels.runtime.config import MaxRegisters, MmaSide, Stages, Warps, mma_side, powers_of_2
from kcli.kernels.runtime.device import is_hopper, stream_k_sms


class MlaConfig(NamedTuple):
    gluon: Annotated[int, (0, 1)]  # whether to run the Hopper kernel where it can
    sms: Annotated[int, range(1, 1025)]  # to spread the tiles over
    # The rest is for the other kernel.
    block_m: Annotated[int, powers_of_2(16, 64)]  # packed (token, head) rows in a CTA
    block_n: MmaSide  # keys in a tile
    ctas_per_sm: Annotated[int, range(1, 5)]
    num_warps: Warps
    num_stages: Stages


class HopperMlaConfig(NamedTuple):
    tiles_in_flight: Annotated[int, range(1, 4)]  # from memory, for one SM
    delays_values: Annotated[int, (0, 1)]  # whether a tile's P·V waits for the next tile's Q·Kᵀ


class MlaCombineConfig(NamedTuple):
    loads: Annotated[int, powers_of_2(1024, 16384)]  # of 16 bytes, that a CTA has in flight
    num_warps: Warps
    maxnreg: MaxRegisters


def mla_config(q: Tensor, cache: Tensor) -> MlaConfig:
    rows = token_count(q) * q.shape[-2]
    block_m, block_n, ctas_per_sm, stages = 16, 32, 2, 3
    if q.itemsize == 4:
        block_n, stages = 16, 1
    elif not is_hopper(q.device):  # within sm_86's 99 KB of shared memory
        block_m, block_n = min(mma_side(rows), 32), 16
    elif rows > 16:
        block_m, ctas_per_sm = min(mma_side(rows), 64), 1
    elif cache.itemsize == 2 and token_count(q) == 1:  # otherwise a tile passes through registers
        block_n, ctas_per_sm = 64, 1
    return MlaConfig(
        gluon=1,
        sms=stream_k_sms(q.device),
        block_m=block_m,
        block_n=block_n,
        ctas_per_sm=ctas_per_sm,
        num_warps=8 if block_m == 64 else 4,
        num_stages=stages,
    )


def hopper_mla_config(is_fp8: bool) -> HopperMlaConfig:
    """More tiles in flight only let some SMs starve others. Delayed, P·V runs during the next softmax."""
    if is_fp8:  # whose conversion leaves P·V no time to wait
        return HopperMlaConfig(tiles_in_flight=2, delays_values=0)
    return HopperMlaConfig(tiles_in_flight=1, delays_values=1)


def mla_combine_config(partial_rows: int) -> MlaCombineConfig:
    return MlaCombineConfig(loads=2048 if partial_rows <= 16 else 4096, num_warps=8, maxnreg=255)
