"""Made-up rows, to test the commands that only read the store."""

import os
from pathlib import Path

import numpy as np

from kcli.results.schema import Row
from kcli.results.store import RunWriter


def row(median=100.0, length=256, provider="kcli", noise=0.002, seed=0, fields=None, **changes):
    samples = median * (1 + noise * np.random.default_rng(seed).standard_normal(30))
    p20, p50, p80 = np.percentile(samples, (20, 50, 80)).tolist()
    timed = {
        "samples_us": samples.tolist(), "median_us": p50, "p20_us": p20, "p80_us": p80,
        "peak_memory_bytes": length << 20, "gb_per_s": 1e5 / median,
    }  # fmt: skip
    columns = {
        "run_id": None, "tag": None, "kernel": "uninstalled", "stage": None, "provider": provider,
        "role": "kernel" if provider == "kcli" else "peer", "mode": "forward", "seed": 0,
        "params": {"length": length, "dtype": "bf16", **(fields or {})}, "timing_method": "made-up",
        "device": "Made-up GPU", "driver": None, "versions": {}, "git_commit": None,
        "extra": {"axis": "length", "sweep_mode": "token_length", "ceilings": {"bytes_per_second": 3e12}},
    }  # fmt: skip
    return Row(**columns | ({} if "status" in changes else timed) | changes)


def store(rows, tag=None):
    """As one run, whose id is returned."""
    writer = RunWriter(Path(os.environ["KCLI_RESULTS"]))
    for each in rows:
        each.run_id, each.tag = writer.run_id, tag
    writer.rows += rows
    writer.finish()
    return writer.run_id
