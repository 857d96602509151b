"""The decoding cases that are checked and timed."""

import itertools
from dataclasses import replace

from kcli.api import in_each_dtype
from kcli.plugins.paged.decode.case import Case

VERIFY_CASES = [
    *in_each_dtype(
        Case(2, 17, 4, 2, 64, 16),
        Case(2, 2100, 2, 1, 16, 16, lengths="random", pattern="peaked"),  # many tiles, and no option
        Case(2, 40, 2, 1, 16, 4, new_tokens=4, kv_dtype="e5m2", append=True, bad_pages=True),
        Case(6, 65, 2, 1, 32, 16, lengths="edges", pattern="planted", return_lse=True, out=True),
        Case(1, 1000, 32, 2, 128, 16, pattern="planted", layout="token-major", return_lse=True),
        Case(2, 300, 7, 1, 80, 5, lengths="random", pattern="peaked", layout="sliced", out=True),
        Case(1, 130, 40, 1, 256, 1, pattern="planted", layout="transposed-q", scale=0.1),
        Case(
            batch=3,
            kv_len=90,
            heads=4,
            kv_heads=2,
            head_dim=32,
            page_size=8,
            lengths="edges",
            pattern="peaked",
            return_lse=True,
            new_tokens=3,
            window_left=6,
            softcap=5.0,
            alibi=True,
            sinks=True,
            kv_dtype="e4m3",
            append=True,
        ),
        Case(2, 40, 2, 1, 32, 16, out=True, new_tokens=2, alibi=True, interface="colossalai-chunked"),
    ),
    Case(),
    Case(pattern="planted", dtype="bf16"),
    Case(1, 32768, 32, 8, page_size=16, pattern="planted", return_lse=True),
    Case(32, 4096, 28, 4, page_size=16, dtype="bf16", lengths="random", pattern="peaked"),
    Case(16, 16384, 32, 8, page_size=16, lengths="ragged", pattern="planted", new_tokens=4, kv_dtype="e4m3"),
]

_COLOSSALAI_GRID = [
    Case(
        batch=batch,
        kv_len=pages * page_size,
        heads=16,
        kv_heads=16 // group,
        head_dim=128,
        page_size=page_size,
        lengths=lengths,
        layout="transposed-q",
        interface="colossalai",
    )
    for batch, page_size, pages, group in itertools.product((4, 7, 32), (16, 32, 64), (8, 32), (1, 2, 16))
    for lengths in ("equal", "random")
]
_GROUPED = Case(heads=32, kv_heads=8, page_size=16)
_UNEVEN = replace(_GROUPED, batch=5, kv_len=700, lengths="random", pattern="planted", return_lse=True)
FULL_CASES = [
    *_COLOSSALAI_GRID,
    *in_each_dtype(
        Case(3, 200, 10, 2, 96, 7, lengths="random", pattern="planted"),
        Case(2, 200, 2, 2, 192, 128, lengths="random", pattern="peaked", return_lse=True),
        Case(1, 700, 128, 1, 16, 48, pattern="planted", layout="sliced"),
        Case(8, 8192, 32, 8, 128, 16, lengths="random", pattern="planted", return_lse=True),
        replace(_UNEVEN, new_tokens=5, append=True),
        replace(_UNEVEN, window_left=100, sinks=True),
        replace(_UNEVEN, pattern="peaked", softcap=10.0),
        replace(_UNEVEN, alibi=True, layout="token-major"),
        replace(_UNEVEN, kv_dtype="e4m3"),
        replace(_UNEVEN, bad_pages=True),
        replace(_UNEVEN, head_dim=512, new_tokens=2),
        replace(_UNEVEN, head_dim=192, v_head_dim=128, kv_dtype="e4m3", append=True, out=True),
        replace(_UNEVEN, kv_dtype="e5m2", head_dim=80, layout="sliced", append=True),
        replace(_UNEVEN, return_lse=False, new_tokens=4, alibi=True, interface="colossalai-chunked"),
    ),
    Case(64, 16384, 32, 8, page_size=16, dtype="bf16", pattern="planted"),
    replace(_GROUPED, batch=64, kv_len=65536, lengths="ragged", pattern="planted", return_lse=True),
    Case(1, 65536, 8, 1, pattern="planted", return_lse=True),
    Case(1100, 200, 4, 2, lengths="random", pattern="planted"),
]

BENCH_CASES = [
    *(Case(kv_len=kv_len) for kv_len in (256, 1024, 4096, 8192)),
    *(
        replace(_GROUPED, batch=batch, kv_len=kv_len)
        for batch, kv_len in ((1, 1024), (1, 32768), (8, 4096), (64, 4096), (256, 1024))
    ),
    replace(_GROUPED, batch=64, kv_len=65536, lengths="ragged"),
    Case(32, 4096, 28, 4, page_size=16),
    Case(32, 2048, 16, 1),
    replace(_GROUPED, batch=32, kv_len=8192, lengths="random"),
    replace(_GROUPED, batch=64, kv_dtype="e4m3"),
    replace(_GROUPED, batch=64, new_tokens=4),
]
CPU_BENCH_CASES = [Case(batch=4, kv_len=256)]
