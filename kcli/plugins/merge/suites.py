"""The merges that are checked and timed."""

import itertools

from kcli.api import Grid, in_each_dtype
from kcli.plugins.merge.case import Case

VERIFY_CASES = [
    *in_each_dtype(
        Case(1, 1, 1, empty="none"),
        Case(37, 6, 96),
        Case(1100, 2, 64),  # many tiles, and no option
        Case(29, 5, 192, empty="garbage", in_place=True, prefix_tokens=20),
        Case(50, 3, 33, empty="garbage", pattern="peaked", layout="sliced"),
        Case(21, 8, 64, empty="garbage", layout="transposed", prefix_tokens=9, fp8=True),
    ),
    Case(),
    Case(4099, 16, 192, "fp16", "garbage", in_place=True),
    Case(pattern="peaked", prefix_tokens=3000, fp8=True),
]

SWEEP: Grid = {"tokens": [64, 256, 1024, 4096, 16384]}
VLLM_GRID: Grid = {
    "tokens": (256, 512, 613, 1024, 1536, 4096),
    "heads": (4, 8, 16, 32, 48, 64),
    "head_dim": (32, 48, 64, 96, 128, 256),
    "dtype": ("fp16", "fp32", "bf16"),
}
FULL_CASES = [
    *itertools.starmap(Case, itertools.product(*VLLM_GRID.values())),
    *in_each_dtype(
        Case(300, 128, 512, empty="garbage", pattern="peaked", in_place=True),
        Case(7, 3, 5000, layout="sliced", in_place=True),
        Case(1000, 7, 80, empty="garbage", layout="sliced", prefix_tokens=0, fp8=True),
    ),
]

BENCH_CASES = [
    Case(256, 4, 32, "fp16"),
    Case(256, 16, 128, "fp16"),
    Case(1536, 16, 48, "fp32"),
    Case(613, 48, 96),
    Case(1024, 32, 128),
    Case(4096, 64, 64, "fp16"),
    Case(),
    Case(fp8=True),
]
CPU_BENCH_CASES = [Case(256, 16)]
