"""The cases of sparse attention that are checked and timed."""

from kcli.api import in_each_dtype
from kcli.plugins.video.sparse.case import Case

VERIFY_CASES = [
    *in_each_dtype(
        Case((3, 8, 8), 1, density=0.5, pattern="noise", max_error=0.1),
        # Enough blocks that the budget leaves some out, whatever the seed.
        Case((4, 9, 11), 1, 88, 5, strides="transposed", video_start=3, max_error=0.15),
    ),
    Case((1, 8, 8), 1, batch=2, dtype="fp16", pattern="noise"),
    Case((5, 14, 16), 1, 64, dtype="fp16", layout_reuse="q_from_k", density=0.6),  # many tiles
    Case((5, 14, 16), 1, 64),  # enough summaries that a fault in them shows in bf16
    Case((8, 24, 40), 4),
]

FULL_CASES = [
    *in_each_dtype(
        Case((7, 11, 13), 3, 64, 77, 2, strides="sliced", density=0.3, max_error=0.1),
        Case((9, 30, 45), 4, 96, layout_reuse="k_from_q", pattern="smooth", video_start=226),
    ),
    Case((8, 24, 40), 4, pattern="noise", density=1.0),
    Case((21, 45, 80), 4, context=512, max_error=0.02),
    Case(),
]

BENCH_CASES = [
    Case(max_error=0.03),
    Case(heads=6, pattern="noise", max_error=0.03),
    Case((4, 32, 32), 6, 64, max_error=0.03),
]

CPU_BENCH_CASES = [Case((4, 12, 20), 2, dtype="fp32")]
