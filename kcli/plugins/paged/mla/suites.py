"""The MLA cases that are checked and timed."""

from dataclasses import replace

from kcli.api import in_each_dtype
from kcli.plugins.paged.mla.case import Case

VERIFY_CASES = [
    *in_each_dtype(
        Case(1, 1100, 16, latent_dim=32, rotary_dim=16, pattern="planted"),  # many tiles, and no option
        Case(2, 1300, 4, latent_dim=32, rotary_dim=16, lengths="random", pattern="peaked"),
        Case(6, 65, 5, page_size=16, lengths="edges", pattern="planted", return_lse=True, out=True),
        Case(
            2,
            100,
            7,
            3,
            256,
            32,
            5,
            lengths="random",
            layout="sliced",
            return_lse=True,
            kv_dtype="e4m3",
            bad_pages=True,
        ),
    ),
    Case(4, pattern="planted"),
    Case(9, 3000, 128, 2, lengths="random", pattern="peaked", layout="transposed-q", return_lse=True),
]

_UNEVEN = Case(5, 700, 40, lengths="random", pattern="planted", return_lse=True)
FULL_CASES = [
    *in_each_dtype(
        replace(_UNEVEN, new_tokens=5, page_size=48, bad_pages=True),
        replace(_UNEVEN, latent_dim=256, rotary_dim=32, page_size=256),
        replace(_UNEVEN, new_tokens=2, kv_dtype="e4m3"),
        replace(_UNEVEN, heads=1, latent_dim=100, rotary_dim=0, page_size=1, kv_dtype="e5m2"),
    ),
    Case(1, 65536, pattern="planted", return_lse=True),
    Case(16, 16384, 128, lengths="ragged", pattern="planted", return_lse=True),
    Case(1100, 200, 32, lengths="random", pattern="planted"),
]

BENCH_CASES = [
    Case(),
    Case(1, 32768),
    Case(256, 1024),
    *(Case(heads=heads) for heads in (32, 64, 128)),
    Case(heads=128, new_tokens=2),
    Case(8, 1024),
    Case(64, 8192, 128, lengths="random"),
    Case(page_size=16),
    *(Case(heads=heads, kv_dtype="e4m3") for heads in (16, 128)),
]
CPU_BENCH_CASES = [Case(4, 256)]
