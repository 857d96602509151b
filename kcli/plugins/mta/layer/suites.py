"""The cases of the whole multi-token attention that are checked and timed."""

from dataclasses import replace
from typing import get_args

from kcli.api import DType
from kcli.plugins.mta.layer.case import Case

MIXES_ALONE = Case(pre_conv=False, post_conv=False)
DECODING = Case(queries=11)

_INTERPRETED_DTYPES: tuple[DType, ...] = "fp16", "fp32"
_TINY = Case(1, 5, 4, 2, 8, conv_size=(2, 3), pattern="planted", layout="projected")
_SHORT_Q = replace(MIXES_ALONE, batch=2, seq_len=67, heads=2, head_dim=24, queries=5, layout="sliced")

VERIFY_CASES = [
    *(replace(case, dtype=dtype) for case in (_TINY, _SHORT_Q) for dtype in _INTERPRETED_DTYPES),
    replace(_TINY, seq_len=9, pattern="offset", dtype="fp16"),
    *(
        replace(_TINY, seq_len=6, heads=2, dtype=dtype, pattern="flat", doc_len=2)
        for dtype in get_args(DType)
    ),
    replace(_SHORT_Q, dtype="fp16", doc_len=2, ragged=True),
    # Many tiles of keys. The interpreter takes a minute for a few hundred queries.
    Case(1, 1100, 1, None, 16, 4, conv_size=(2, 3), dtype="fp16", pattern="peaked"),
    replace(_TINY, seq_len=200, heads=16, kv_heads=4, head_dim=32, conv_size=(3, 5)),
    replace(_TINY, seq_len=200, heads=16, kv_heads=4, head_dim=32, conv_size=(3, 5), pattern="offset"),
    replace(_SHORT_Q, heads=16),
    Case(2, 1000, pattern="planted"),
    Case(2, 1000, doc_len=150, ragged=True),
    replace(MIXES_ALONE, batch=2, seq_len=1024, kv_heads=4, dtype="fp16", pattern="peaked"),
    DECODING,
]

FULL_CASES = [
    Case(1, 1, 2, None, 8, dtype="fp16"),
    Case(1, 4, 1, None, 16, pre_mix=False, post_mix=False, dtype="fp16", pattern="peaked"),
    Case(1, 20, 2, 1, 40, conv_size=(3, 19), post_conv=False, dtype="fp32"),
    Case(1, 270, 2, None, 16, 14, pre_conv=False, dtype="fp16", pattern="planted"),
    Case(),
    MIXES_ALONE,
    Case(2, 1000, pattern="offset"),
    replace(MIXES_ALONE, batch=2, seq_len=1000, dtype="fp16", pattern="offset"),
    Case(1, 4100, 7, None, 64, pattern="planted"),  # several bands
    Case(3, 2048, 10, 2, 128, 700, dtype="fp16", pattern="peaked", layout="projected"),
    Case(1, 1500, 16, 4, 64, dtype="fp32", pattern="planted"),
    Case(1, 777, 32, 8, 128, conv_size=(8, 13), layout="sliced"),
    Case(1, 512, 64, 8, 256, conv_size=(2, 9)),
    Case(2, 1024, pre_conv=False, pre_mix=False, post_conv=False, post_mix=False, pattern="peaked"),
    replace(DECODING, batch=1, seq_len=32768, pattern="planted"),
    Case(1, 32768),
    Case(doc_len=256),
    Case(2, 1000, pattern="offset", doc_len=333),
    Case(2, 300, 4, 2, 32, dtype="fp32", doc_len=3, ragged=True),
    Case(1, 9000, 16, 4, 64, pattern="peaked", doc_len=1500, ragged=True),  # several bands
    replace(DECODING, batch=3, seq_len=9000, doc_len=3000, ragged=True),
]

BENCH_CASES = [Case(), MIXES_ALONE, Case(doc_len=256)]

CPU_BENCH_CASES = [Case(1, 128, 4)]
