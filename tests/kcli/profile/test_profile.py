"""`kcli profile`."""

import json
import shutil

import pytest

from kcli.profile.launches import Launch, bound
from kcli.profile.resources import ARCHS, arch_name
from kcli.profile.run import Profile
from kcli.profile.tracing import launches_in
from kcli.report.profile import profile_section
from tests.kcli.stored import row


@pytest.mark.parametrize(
    ("arch", "warps", "registers", "shared_bytes", "ctas"),
    [
        ("sm_90", 4, 128, 0, 4),
        ("sm_90", 4, 129, 0, 3),
        ("sm_90", 1, 200, 0, 8),  # each scheduler has its own quarter of the registers
        ("sm_90", 1, 16, 0, 32),
        ("sm_90", 4, 32, 114 << 10, 1),  # the system's own KiB tips it
        ("sm_86", 8, 32, 0, 6),
        ("sm_86", 4, 32, 100 << 10, 0),
    ],
)
def test_resident_ctas(arch, warps, registers, shared_bytes, ctas):
    assert ARCHS[arch].resident_ctas(warps, registers, shared_bytes) == ctas


def test_spellings_of_an_architecture():
    assert set(map(arch_name, ["sm_90", "SM90a", "90", "9.0"])) == {"sm_90"}


def test_an_overlap_counts_once_and_the_clocks_own_work_not_at_all():
    facts = {"grid": [8, 1, 1], "block": [128, 1, 1], "registers per thread": 128, "shared memory": 0}
    events = []

    def launch(name, asked, start, duration, kind="kernel"):
        args = facts | {"correlation": len(events)}
        events.append({"cat": "cuda_driver", "name": "launch", "ts": asked, "dur": 1, "args": args})
        events.append({"cat": kind, "name": name, "ts": start, "dur": duration, "args": args})

    launch("flush", 0, 500, 100)
    for call in range(3):
        host, gpu = 10 + 10 * call, 1000 + 50 * call
        events.append({"cat": "user_annotation", "name": "kcli call", "ts": host, "dur": 8, "args": {}})
        launch("first", host + 1, gpu, 20)
        launch("dependent", host + 2, gpu + 5, 35)
        launch("fill", host + 3, gpu + 43, 5, "gpu_memset")
    found = launches_in(json.dumps({"traceEvents": events}), 3, ARCHS["sm_90"])
    assert [(each.name, each.gap_us, each.time_us, each.occupancy) for each in found] == [
        ("first", 2, 20, 0.25),
        ("dependent", 0, 20, 0.25),
        ("fill", 3, 5, None),
    ]


@pytest.mark.parametrize(
    ("time_us", "host_us", "memory", "tensor_cores", "verdict"),
    [
        (100, 20, 0.9, 0.1, "memory"),
        (100, 20, 0.2, 0.8, "tensor cores"),
        (2.5, 1, 0.1, None, "launches"),
        (100, 200, 0.9, 0.1, "the host"),
        (100, 20, 0.1, 0.1, "latency"),
        (100, 20, None, None, "its kernels"),
    ],
)
def test_what_bounds_a_call(time_us, host_us, memory, tensor_cores, verdict):
    line = bound([Launch("kernel", time_us, 1)], time_us + 1, host_us, memory, tensor_cores)
    assert line.startswith(f"Bound by {verdict}")


@pytest.mark.parametrize(("call_us", "warns"), [(410, False), (500, True)])
def test_the_table_folds_many_launches_and_warns_if_they_miss_the_calls_time(call_us, warns):
    launches = [
        Launch("void at::fill<float>(int)", 9, 1, (n, 1, 1), 4, 32, None, 0, 16, 1.0) for n in range(40)
    ]
    section = profile_section(Profile(row(call_us, extra={"defaults": {}}), launches))
    assert section.rows == [["fill×40", "40.0", "360.0", "90%", "varies", "4", "32", "-", "0.0", "100%"]]
    assert any("disagree" in note for note in section.notes) == warns


def test_without_a_gpu_it_compiles_for_the_architecture(kcli, tmp_path):
    (launch,) = kcli(f"profile merge --tokens 64 --arch 8.6 --dump {tmp_path}/ir --format json").records
    assert (launch["name"], launch["grid"], launch["time_us"]) == ("merge_pair_kernel", [128, 1, 1], None)
    assert launch["registers"] > 0 and launch["spill_bytes"] == 0
    files = {path.suffix: path.read_text() for path in (tmp_path / "ir").iterdir()}
    assert set(files) == {".ttir", ".ttgir", ".llir", ".ptx", ".sass"}
    assert ".target sm_86" in files[".ptx"] and "LDG" in files[".sass"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--arch sm_75", "unknown --arch"),
        ("--arch 90 --ncu", "--ncu needs a GPU"),
        ("--provider kcli,eager", "one provider"),
    ],
)
def test_bad_input_gets_one_line(options, cause, kcli):
    result = kcli(f"profile merge {options}")
    assert (result.code, len(result.err.splitlines()), cause in result.err) == (2, 1, True)


@pytest.mark.gpu
def test_launches_and_gaps_add_up_to_the_calls_time(kcli, tmp_path):
    launches = kcli(f"profile mta --seq-len 2048 --trace {tmp_path}/trace.json --format json").records
    assert [each["name"] for each in launches].count("convolve_kernel") == 2
    assert sum(each["time_us"] + each["gap_us"] for each in launches) == pytest.approx(
        launches[0]["call_us"], rel=0.1
    )
    assert all(each["spill_bytes"] is not None and 0 < each["occupancy"] <= 1 for each in launches)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_ncu_sees_just_the_calls_launches(kcli, tmp_path):
    result = kcli("profile decode --ncu --format json")
    assert result.code == 0, result.err
    (launch,) = result.records
    assert launch["ncu_dram"] > 0.5 > launch["ncu_tensor_cores"]
    assert len(list(tmp_path.glob("results/profiles/*.ncu-rep"))) == 1
