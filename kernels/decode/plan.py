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
    # Looking up a page takes a stage of its own, so five stages keep two tiles of K and V in flight.
    return Tiles(rows, min(rows_in_8_kib, 128), dim, warps=4, stages=5 if itemsize == 2 else 3)


def count_workers(batch: int, lanes: int, processors: int) -> int:
    most = max(1, 2 * processors // lanes)
    return most


EXPERIMENT = {"JOIN_COST": 1.0, "LEAST_SHARE": 2, "GUESS": 0, "HOIST": 0, "RUN": 0, "TOUCH": False, "PAIRED": False, "JOIN_FLOATS": 8192, "BLOCK_BATCH": 128}
