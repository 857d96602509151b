"""The cases behind a shared prefix that are checked and timed."""

from kcli.api import in_each_dtype
from kcli.plugins.paged.prefix.case import Case

VERIFY_CASES = [
    *in_each_dtype(
        Case(6, 320, 40, 4, 2, 64, lengths="edges", pattern="planted", return_lse=True),
        Case(3, 1104, 1100, 2, 1, 16, pattern="peaked"),  # many tiles, and no option
        Case(20, 35, 9, 7, 1, 80, 5, lengths="random", pattern="peaked", layout="sliced"),
        Case(2, 64, 300, 2, 1, 32, 32, pattern="planted", layout="token-major", scale=0.1),
    ),
    Case(pattern="planted", return_lse=True),
    Case(100, 2048, 1000, 28, 4, dtype="bf16", lengths="random", pattern="peaked"),
]

FULL_CASES = in_each_dtype(
    Case(1, 512, 20, pattern="planted"),
    Case(5, 0, 100, lengths="random"),
    Case(33, 700, 70, 6, 3, 256, 7, lengths="random", pattern="planted", layout="transposed-q"),
    Case(300, 1024, 64, 16, 16, 16, 64, lengths="edges", pattern="planted", return_lse=True),
    Case(4, 32768, 4096, lengths="random", pattern="planted"),
)

BENCH_CASES = [Case(), Case(256), Case(8), *(Case(prefix_len=n) for n in (64, 512, 32768))]

CPU_BENCH_CASES = [Case(4, 256, 32)]
