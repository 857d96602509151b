"""Choosing the decoder's tiles and its number of workers, from shapes alone."""

from typing import NamedTuple

from kcli.kernels.common.launch import next_power_of_2


class Tiles(NamedTuple):
    rows: int
    keys: int
    dim: int
    warps: int
    stages: int
    registers: int | None = None


def choose_tiles(rows: int, head_dim: int, itemsize: int) -> Tiles:
    """For this many queries to a KV head."""
    dim = max(16, next_power_of_2(head_dim))  # 16 is a tensor-core product's least side
    rows_in_8_kib = max(16, 8192 // (dim * itemsize))
    rows = min(max(16, next_power_of_2(rows)), rows_in_8_kib, 64)
    if itemsize == 2:
        return Tiles(rows, min(rows_in_8_kib, 128), dim, warps=4, stages=3)
    return Tiles(rows, min(rows_in_8_kib, 128), dim, warps=4, stages=3)


def count_workers(batch: int, lanes: int, processors: int) -> int:
    return max(1, (256 if processors > 4 else 8) // lanes)


EXPERIMENT = {"JOIN_COST": 0.0, "LEAST_SHARE": 2, "GUESS": 0, "HOIST": 0, "RUN": 1, "MOST": 32, "TEAM": 16, "PAIRED": False, "JOIN_FLOATS": 8192}
