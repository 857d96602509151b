"""Every kernel is compiled, under the oldest and the newest Triton, and its machine code is inspected.

The interpreter accepts code that the compiler refuses, and cannot show what makes a kernel slow.
"""

import json
import os
import re
import sys
import tomllib
from pathlib import Path
from select import select
from subprocess import PIPE, Popen
from typing import NamedTuple

import pytest
import triton

from tests.kernels.machine_code import (
    constant_wgmma_operands,
    unset_descriptors,
    unset_wgmma_operands,
    unused_barriers,
)
from tests.support import ROOT, TIMEOUT_SECONDS, fresh_environment

LEAST_SHARED_MEMORY = 99 * 1024  # of any GPU since Ampere


class Cost(NamedTuple):
    """Summed over the variants of a kernel that one call compiles for sm_90."""

    accesses: int  # instructions that read or write global memory: a load that narrows becomes up to eight
    shuffles: int
    spilled: int  # bytes of stack


SLACK = Cost(6, 12, 0)

# The larger of the two Tritons' costs, as they were when the calls were last timed on an H100.
BUDGETS = {
    "decode": {
        ("GQA", "decode_kernel"): Cost(75, 33, 0),
        ("fp8", "decode_kernel"): Cost(120, 45, 0),
        ("large batch", "decode_kernel"): Cost(52, 50, 8),
        ("several tokens", "decode_kernel"): Cost(72, 36, 0),
        ("key mask", "decode_kernel"): Cost(124, 31, 0),
    },
    "prefill": {
        ("chosen", "hopper_prefill_kernel"): Cost(237, 109, 0),
        ("plain Triton", "prefill_kernel"): Cost(185, 63, 0),
    },
    "mla": {
        ("chosen", "hopper_mla_kernel"): Cost(321, 25, 72),
        ("chosen", "mla_combine_kernel"): Cost(110, 33, 0),
    },
    "shared-prefix": {
        ("plain", "prefix_split_kernel"): Cost(148, 34, 0),
        ("plain", "merge_states_kernel"): Cost(5, 0, 0),
    },
    "merge": {
        ("plain", "merge_states_kernel"): Cost(6, 0, 0),
        ("plain", "merge_pair_kernel"): Cost(8, 0, 0),
        ("many states", "merge_states_kernel"): Cost(7, 34, 0),
        ("many states", "merge_pair_kernel"): Cost(6, 0, 0),
    },
    "mta": {
        ("plain", "toeplitz_kernel"): Cost(10, 0, 0),
        ("plain", "row_stats_kernel"): Cost(4, 20, 0),
        ("plain", "convolve_kernel"): Cost(213, 12, 56),
        ("plain", "weight_grad_kernel"): Cost(86, 24, 16),
        ("plain", "sum_partials_kernel"): Cost(18, 14, 0),
        ("odd length", "toeplitz_kernel"): Cost(10, 0, 0),
        ("odd length", "row_stats_kernel"): Cost(18, 40, 0),
        ("odd length", "convolve_kernel"): Cost(593, 12, 184),
        ("odd length", "weight_grad_kernel"): Cost(156, 24, 152),
        ("odd length", "sum_partials_kernel"): Cost(18, 14, 0),
    },
    "mta-attention": {
        ("plain", "qk_kernel"): Cost(60, 0, 0),
        ("plain", "convolve_band_kernel"): Cost(394, 0, 16),
        ("plain", "softmax_kernel"): Cost(88, 20, 0),
        ("plain", "mix_kernel"): Cost(64, 16, 0),
        ("plain", "pv_kernel"): Cost(62, 7, 0),
        ("plain", "dkv_kernel"): Cost(62, 7, 0),
        ("plain", "conv_weight_grad_kernel"): Cost(208, 222, 0),
        ("plain", "softmax_backward_kernel"): Cost(87, 28, 0),
        ("plain", "sum_partials_kernel"): Cost(17, 5, 0),
        ("documents", "documents_kernel"): Cost(48, 82, 0),
        ("documents", "qk_kernel"): Cost(78, 0, 0),
        ("documents", "convolve_band_kernel"): Cost(406, 0, 56),
        ("documents", "softmax_kernel"): Cost(90, 20, 0),
        ("documents", "mix_kernel"): Cost(66, 16, 0),
        ("documents", "pv_kernel"): Cost(85, 7, 0),
        ("documents", "dkv_kernel"): Cost(111, 7, 0),
        ("documents", "conv_weight_grad_kernel"): Cost(216, 222, 0),
        ("documents", "softmax_backward_kernel"): Cost(88, 28, 0),
        ("documents", "sum_partials_kernel"): Cost(17, 5, 0),
        ("step", "count_token_kernel"): Cost(2, 2, 0),
        ("step", "append_token_kernel"): Cost(10, 0, 0),
        ("step", "qk_kernel"): Cost(34, 0, 0),
        ("step", "convolve_last_rows_kernel"): Cost(143, 0, 0),
        ("step", "partial_stats_kernel"): Cost(36, 20, 0),
        ("step", "combine_stats_kernel"): Cost(19, 16, 0),
        ("step", "mix_kernel"): Cost(22, 0, 0),
        ("step", "pv_kernel"): Cost(43, 7, 0),
        ("step", "sum_splits_kernel"): Cost(17, 8, 0),
    },
    "video": {
        ("plain", "moment_kernel"): Cost(33, 8, 0),
        ("plain", "norms_kernel"): Cost(67, 36, 0),
        ("plain", "tail_kernel"): Cost(72, 100, 0),
        ("plain", "directions_kernel"): Cost(74, 220, 424),
        ("plain", "score_kernel"): Cost(28, 0, 0),
        ("plain", "cut_kernel"): Cost(131, 90, 0),
        ("plain", "move_kernel"): Cost(20, 0, 0),
        ("plain", "invert_kernel"): Cost(16, 0, 0),
        ("plain", "means_kernel"): Cost(18, 16, 0),
        ("plain", "affinity_kernel"): Cost(32, 0, 0),
        ("plain", "route_kernel"): Cost(8, 29, 0),
        ("plain", "pack_kernel"): Cost(153, 310, 24),
        ("plain", "block_mask_kernel"): Cost(108, 73, 0),
        ("plain", "sparse_kernel"): Cost(54, 16, 0),
        ("plain", "hopper_sparse_kernel"): Cost(121, 74, 48),
        ("plain", "priority_kernel"): Cost(76, 16, 0),
        ("plain", "probe_kernel"): Cost(55, 8, 0),
        ("plain", "probe_summaries_kernel"): Cost(60, 16, 0),
        ("plain", "errors_kernel"): Cost(8, 4, 0),
    },
}

FOLDERS = {
    "decode": ["kernels/paged/scatter.py", "kernels/paged/decode/*.py"],
    "prefill": ["kernels/paged/prefill/**/*.py"],
    "mla": ["kernels/paged/mla/**/*.py"],
    "shared-prefix": ["kernels/paged/prefix/*.py"],
    "merge": ["kernels/merge/*.py"],
    "mta": ["kernels/mta/partials.py", "kernels/mta/scores/*.py"],
    "mta-attention": ["kernels/mta/partials.py", "kernels/mta/layer/*.py"],
    "video": ["kernels/video/**/*.py", "kcli/benchmark/*.py"],
}
SLOW_CORNERS = {
    "prefill",
    "mla",
    "shared-prefix",
    "mta-attention",
    "video",
}  # compiled only as far as shared memory
PRODUCTS = {
    "decode_kernel", "prefix_split_kernel", "convolve_kernel", "weight_grad_kernel", "sparse_kernel",
    "qk_kernel", "pv_kernel", "dkv_kernel", "convolve_band_kernel", "convolve_last_rows_kernel",
    "conv_weight_grad_kernel", "mix_kernel", "prefill_kernel", "hopper_prefill_kernel",
    "mla_kernel", "hopper_mla_kernel", "hopper_sparse_kernel", "priority_kernel", "probe_kernel",
    "probe_summaries_kernel",
}  # fmt: skip


def supported_tritons():
    dependencies = " ".join(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    oldest, too_new = re.search(r"triton>=3\.(\d+),<3\.(\d+)", dependencies).groups()
    return f"3.{oldest}", f"3.{int(too_new) - 1}"


OLDEST, NEWEST = supported_tritons()


def defined_in(*patterns):
    sources = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    return set(re.findall(r"@(?:triton|gluon).jit(?:\([^)]*\))?\ndef (\w+_kernel)", sources))


def start_compiler(version):
    """`make test` installs both Tritons in the folder TRITONS. Without it, the environment's own must do."""
    variables = {"TRITON_DISABLE_LINE_INFO": "1"}
    if folder := os.environ.get("TRITONS"):
        variables["PYTHONPATH"] = os.pathsep.join([str(Path(folder) / version), os.environ["PYTHONPATH"]])
    elif not triton.__version__.startswith(f"{version}."):
        pytest.skip(f"needs Triton {version}, which `make test` installs")
    command = [sys.executable, "-P", Path(__file__).with_name("compile_ahead.py")]
    return Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=fresh_environment(**variables))


@pytest.fixture(scope="module")
def compile_ahead():
    compilers = {}

    def ask(kernel, version, capability, *options):
        compiler = compilers.pop(version, None) or start_compiler(version)
        print(kernel, capability, *options, file=compiler.stdin, flush=True)
        assert select([compiler.stdout], [], [], TIMEOUT_SECONDS)[0], "the compiler hangs"
        answer = compiler.stdout.readline()
        assert answer, "it does not compile: see stderr"
        compilers[version], report = compiler, json.loads(answer)
        assert report["triton"].startswith(f"{version}.")
        assert all(compiled["mma"] for compiled in report["kernels"] if compiled["name"] in PRODUCTS)
        return report["kernels"]

    yield ask
    for compiler in compilers.values():
        compiler.communicate()


def test_every_kernel_belongs_to_a_test():
    covered = defined_in(*(pattern for patterns in FOLDERS.values() for pattern in patterns))
    assert covered == defined_in("kernels/**/*.py", "kcli/**/*.py")


@pytest.mark.no_gpu
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
@pytest.mark.parametrize("kernel", FOLDERS)
def test_hot_paths_stay_within_their_budgets_on_sm_90(kernel, version, compile_ahead):
    # The oldest Triton meets the corners in the next test.
    options = ["--hot"] if version == OLDEST else ["--quick-corners"] if kernel in SLOW_CORNERS else []
    compiled = compile_ahead(kernel, version, 90, *options)
    assert [variant for variant in compiled if variant["wgmma_hazards"] or variant["unused_barriers"]] == []
    assert {(variant["call"], variant["name"]) for variant in compiled if variant["call"]} == set(
        BUDGETS[kernel]
    )
    assert [variant for variant in compiled if variant.get("is_serialised")] == []
    excess = {}
    for key, budget in BUDGETS[kernel].items():
        variants = [variant for variant in compiled if (variant["call"], variant["name"]) == key]
        cost = Cost(*(sum(variant[field] for variant in variants) for field in Cost._fields))
        if any(found > allowed + slack for found, allowed, slack in zip(cost, budget, SLACK, strict=True)):
            excess[key] = f"{cost}, against {budget}"
    assert excess == {}


@pytest.mark.no_gpu
@pytest.mark.parametrize("kernel", FOLDERS)
def test_it_compiles_for_sm_80_and_fits_its_shared_memory(kernel, compile_ahead):
    # These are large, and have no instruction of sm_80's own in them.
    quick = dict.fromkeys(("mta", "mta-attention", "video"), ("--quick",)) | dict.fromkeys(
        ("prefill", "mla"), ("--quick-corners",)
    )
    compiled = compile_ahead(kernel, OLDEST, 80, *quick.get(kernel, ()))
    assert {variant["name"] for variant in compiled} >= {
        name for name in defined_in(*FOLDERS[kernel]) if "hopper" not in name
    }
    assert [variant for variant in compiled if variant["shared"] > LEAST_SHARED_MEMORY] == []


def test_a_constant_wgmma_operand_is_found():
    ptx = """
        mov.b32 %r1, 0;
        mov.b32 %r2, %r1;
        mov.u32 %r3, 0x0;
        @%p1 ld.global.b32 { %r3 }, [ %rd1 + 0 ];
        prmt.b32 %r4, %r3, %r3, 0x5410;
        mov.b32 %r5, {%rs1, %rs2};
        wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r6,%r7,%r8,%r9}, {%r2,%r3,%r4,%r5}, %rd2, 0;
    """
    assert constant_wgmma_operands(ptx) == ["%r2"]


def test_an_unset_wgmma_operand_is_found():
    sass = """
        /*0000*/ @!P0 LDG.E.64 R64, desc[UR8][R2.64] ;
        /*0010*/      HGMMA.64x16x16.F32.BF16 R32, R64, gdesc[UR12], R32 ;
        /*0020*/      CS2R R66, SRZ ;
        /*0030*/      HGMMA.64x16x16.F32.BF16 R40, R64, gdesc[UR16], R40 ;
    """
    assert unset_wgmma_operands(sass) == ["R66", "R67"]


def test_a_descriptor_that_a_skipped_loop_sets_is_found():
    sass = """
        /*0000*/      UMOV UR4, 0x1 ;
        /*0010*/ @!P1 BRA `(.L_x_1) ;
        /*0020*/      UIADD3.64 UR8, UR4, 0x2, URZ ;
.L_x_1:
        /*0030*/      UMOV UR14, UR4 ;
        /*0040*/      UMOV UR15, UR9 ;
        /*0050*/      HGMMA.64x16x16.F32.BF16 R32, R64, gdesc[UR12], R32 ;
    """
    assert unset_descriptors(sass) == ["UR15"]
    assert unset_descriptors(sass.replace("@!P1 BRA", "NOP")) == []


def test_an_unused_barrier_is_found():
    ttgir = """
        %dead = ttg.local_alloc : () -> !ttg.memdesc<2x1xi64, #shared>
        %ring = ttg.local_alloc : () -> !ttg.memdesc<2x1xi64, #shared>
        %one = ttg.local_alloc : () -> !ttg.memdesc<1x1xi64, #shared>
        %0 = ttg.memdesc_index %dead[%c0] : !ttg.memdesc<2x1xi64, #shared>
        %1 = ttg.memdesc_index %one[%c0] : !ttg.memdesc<1x1xi64, #shared>
        ttg.warp_specialize(%ring, %1) attributes {}
    """
    assert unused_barriers(ttgir) == ["%dead"]
