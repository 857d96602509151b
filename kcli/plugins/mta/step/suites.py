"""The steps of generation that are checked and timed."""

from dataclasses import replace

from kcli.plugins.mta.step.case import Case

_TINY = Case(1, 6, 4, 2, 8, (2, 3), dtype="fp16", pattern="planted")

VERIFY_CASES = [
    _TINY,
    replace(_TINY, pattern="offset"),
    replace(_TINY, dtype="fp32"),
    replace(_TINY, batch=2, seq_len=4, heads=2, pattern="flat", lengths="random"),
    replace(_TINY, batch=2, seq_len=300, heads=2, pattern="peaked", lengths="random"),  # split among CTAs
    replace(_TINY, seq_len=200, heads=16, kv_heads=4, head_dim=32, conv_size=(3, 5), dtype="bf16"),
    Case(2, 200, pattern="offset"),
    Case(3, 5000, pattern="planted", lengths="random"),
]

FULL_CASES = [
    replace(_TINY, convs=False),
    Case(pattern="planted"),
    Case(64, 9, lengths="random"),
    Case(2, 4100, 7, None, 64, (8, 13), mixes=False, dtype="fp16", pattern="peaked"),
    Case(2, 3000, 32, 8, 128, convs=False, lengths="random"),
    Case(1, 1500, 16, 4, 64, dtype="fp32", pattern="planted"),
]

BENCH_CASES = [Case(), Case(1, 4096), Case(16, 2048)]
CPU_BENCH_CASES = [Case(1, 128, 4)]
