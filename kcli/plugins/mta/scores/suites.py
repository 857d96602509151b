"""The cases of multi-token attention on scores that are checked and timed."""

from kcli.api import in_each_dtype
from kcli.plugins.mta.scores.case import Case

VERIFY_CASES = [
    *in_each_dtype(
        Case(1, 16),
        Case(2, 5, 2, 3, (3, 5), causal_conv=False, pattern="planted", layout="sliced"),
        Case(1, 19, 4, 2, 2, 0, groups=2, bias=False, pattern="peaked", layout="transposed"),
        Case(1, 21, 1, 2, (1, 11), pattern="masked"),
        Case(1, 1),
        Case(1, 18, 2, stride=2, dilation=(1, 3), pattern="masked", sparse=True),
    ),
    Case(1, 300, 1, dtype="fp16", pattern="planted"),  # many tiles, and no option
    Case(seq_len=1024, pattern="planted"),
    Case(seq_len=1000, dtype="fp16", pattern="masked", causal_conv=False),
    Case(seq_len=1024, dtype="fp32", pattern="peaked"),
    Case(seq_len=1024, sparse=True),
]

FULL_CASES = [
    *in_each_dtype(
        Case(1, 40, 16, kernel_size=5, groups=16, pattern="planted"),
        Case(1, 48, 16, pattern="peaked", causal_conv=False),
        Case(2, 7, 3, 70, 4, 5, pattern="planted"),
        Case(1, 8, 2, stride=2, causal_conv=False),
        Case(1, 33, 2, dilation=2, pattern="planted"),
    ),
    Case(seq_len=4096),
    Case(seq_len=2048, channels=16, kernel_size=5, groups=16, pattern="peaked"),
    Case(seq_len=1024, channels=16, dtype="fp16", pattern="planted"),
    Case(seq_len=1024, kernel_size=(7, 11), groups=4, pattern="masked"),
    Case(seq_len=1024, stride=3, dilation=2, dtype="fp16", pattern="peaked"),
    Case(seq_len=2048, dtype="fp32", pattern="planted", sparse=True),
    Case(seq_len=8192, stride=2, sparse=True),
    Case(seq_len=16384, pattern="planted"),
]

BENCH_CASES = [
    *(Case(seq_len=length) for length in (32, 256, 1023, 1024, 4096)),
    Case(channels=16, kernel_size=5, groups=16),
    Case(channels=16),
    Case(dtype="fp32", sparse=True),
]
CPU_BENCH_CASES = [Case(seq_len=128)]
