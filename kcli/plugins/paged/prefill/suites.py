"""The prefill cases that are checked and timed."""

from dataclasses import replace

from kcli.api import in_each_dtype
from kcli.plugins.paged.prefill.case import Case

_SMALL = Case(1, 40, heads=4, kv_heads=2, head_dim=32)
VERIFY_CASES = [
    *in_each_dtype(
        Case(2, 150, None, 2, 90, 2, 1, 32, lengths="random", pattern="planted", return_lse=True, padding=3),
        Case(1, 1300, 20, 0, 1, 2, 1, 32, pattern="planted"),  # many tiles, and no option
        Case(
            1,
            30,
            9,
            1,
            7,
            7,
            1,
            24,
            5,
            pattern="peaked",
            layout="sliced",
            scale=0.1,
            out=True,
            causal=False,
            bad_pages=True,
        ),
        replace(
            _SMALL,
            batch=3,
            new_tokens=20,
            lengths="edges",
            pattern="peaked",
            layout="token-major",
            return_lse=True,
            window_left=6,
            softcap=5.0,
            alibi=True,
            sinks=True,
            kv_dtype="e4m3",
            padding=1,
            write=True,
        ),
    ),
    Case(2, 2048, pattern="planted", return_lse=True),
    Case(2, 4096, 300, 20, 9000, 28, 4, dtype="bf16", lengths="random", pattern="peaked"),
]

_MIX = Case(3, 1500, 400, 5, 5000, lengths="random", pattern="planted", return_lse=True)
FULL_CASES = [
    *in_each_dtype(
        replace(_MIX, heads=10, kv_heads=2, head_dim=64, page_size=48, layout="token-major"),
        replace(_MIX, heads=8, head_dim=256, page_size=256, pattern="peaked", softcap=10.0),
        replace(_MIX, head_dim=96, window_left=700, sinks=True, layout="transposed-q"),
        replace(_MIX, kv_dtype="e5m2", alibi=True, write=True),
        replace(_MIX, heads=8, kv_heads=1, head_dim=512),
        replace(_MIX, heads=8, head_dim=192, v_head_dim=128, write=True),
    ),
    replace(_MIX, causal=False, padding=500, out=True),
    replace(_MIX, bad_pages=True),
    replace(_MIX, page_size=1),
    replace(_MIX, kv_dtype="e4m3", dtype="bf16"),
    Case(1, 16384, dtype="bf16", pattern="planted"),
    Case(1, 32768, 128, pattern="planted", return_lse=True),
    Case(1, 65536, 1, 63, lengths="random", pattern="planted", return_lse=True),
]

# These also run with large pages, where the peers are at their best.
_CLOSE_RACES = [
    Case(4, 4096),
    Case(1, 16384),
    Case(16, 1024),
    Case(1, 16384, 2048),
    Case(1, 32768, 128),
    Case(1, 256, decodes=127),
    Case(64, 4096, 1),
]
BENCH_CASES = [
    *(replace(case, page_size=page_size) for page_size in (16, 128) for case in _CLOSE_RACES),
    Case(16, 2048, lengths="random"),
    Case(1, 8192, 1024, decodes=64),
    Case(64, 4096, 4),
    Case(1, 32768, 1),
    Case(8, 4096, 1),
    Case(1, 65536, 1, decodes=63, lengths="random"),
    Case(head_dim=64),
    Case(head_dim=256, heads=16),
    Case(head_dim=512, heads=16, kv_heads=2),
    Case(head_dim=192, v_head_dim=128, heads=16, kv_heads=16),
    Case(softcap=50.0),
    Case(kv_dtype="e4m3"),
    Case(1, 8192, 1024, decodes=64, kv_dtype="e4m3"),
]
CPU_BENCH_CASES = [Case(2, 256, heads=8, kv_heads=2)]
