"""The interpreter accepts code that the compiler refuses, so every kernel is compiled too."""

import json
import re
from pathlib import Path

import pytest

from tests.support import run_python

ROOT = Path(__file__).parents[2]
LEAST_SHARED_MEMORY = 99 * 1024  # of any GPU since Ampere


@pytest.mark.no_gpu
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    process = run_python(Path(__file__).with_name("compile_ahead.py"), capability)
    assert process.returncode == 0, process.stderr[-3000:]
    compiled = json.loads(process.stdout)

    sources = "".join(
        path.read_text() for folder in ("kernels", "kcli") for path in (ROOT / folder).rglob("*.py")
    )
    assert {kernel["name"] for kernel in compiled} == set(
        re.findall(r"@triton.jit(?:\([^)]*\))?\ndef (\w+_kernel)", sources)
    )
    if capability == 80:
        assert not [kernel for kernel in compiled if kernel["shared"] > LEAST_SHARED_MEMORY]
    products = {
        "decode_kernel",
        "prefix_split_kernel",
        "convolve_kernel",
        "weight_grad_kernel",
        "sparse_kernel",
        "into_band_kernel",
        "over_keys_kernel",
        "over_queries_kernel",
        "convolve_band_kernel",
        "conv_weight_grad_kernel",
        "mix_kernel",
    }
    assert all(kernel["mma"] for kernel in compiled if kernel["name"] in products)
