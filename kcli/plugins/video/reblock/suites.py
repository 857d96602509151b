"""The cases of reblocking that are checked and timed."""

from kcli.api import in_each_dtype
from kcli.plugins.video.case import Video

_SMALL_GRID = (8, 24, 40)


VERIFY_CASES = [
    *in_each_dtype(
        Video((2, 8, 8), 1, pattern="noise"),
        Video((3, 9, 10), 1, context=5, layout_reuse="k_from_q", moment="unit", strides="transposed"),
    ),
    Video((1, 5, 13), 2, batch=2, dtype="fp16", layout_reuse="q_from_k", m2_side="none"),
    Video((5, 14, 16), 1, 64, dtype="fp16", layout_reuse="q_from_k"),  # many tiles
    Video(_SMALL_GRID, 4),
]

FULL_CASES = [
    *in_each_dtype(
        Video((7, 11, 13), 3, 64, 77, 2, m2_side="key", strides="sliced"),
        Video((9, 30, 45), 4, 88, m2_side="query", pattern="smooth"),
    ),
    Video(_SMALL_GRID, 4, pattern="noise", moment="unit"),
    Video((21, 45, 80), 4, context=512, layout_reuse="q_from_k"),
    Video(),
]

# A whole video's checks take over half a minute, and `sparse` times its reblocking anyway.
BENCH_CASES = [Video(_SMALL_GRID, 8, pattern="smooth", beta=1.0)]

CPU_BENCH_CASES = [Video((4, 12, 20), 2, dtype="fp32")]
