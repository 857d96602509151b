import dataclasses
import importlib.util
import json
import math
from dataclasses import astuple

import pytest
import torch
import triton

from kcli.api import Unsupported
from kcli.core import registry
from kcli.core.providers import load_providers
from kcli.correctness.trial import Trial
from kcli.plugins import merge
from kcli.plugins.mta import layer, scores, step
from kcli.plugins.paged import decode, prefill, prefix
from tests.support import DEVICE, run_python

KERNELS = [
    "decode",
    "merge",
    "merge-states",
    "mla",
    "mta",
    "mta-attention",
    "mta-step",
    "prefill",
    "reblock",
    "shared-prefix",
    "sparse",
]


def test_verify_needs_no_setting_up():
    process = run_python("-m", "kcli", "verify", "merge", "--dtype", "fp16", "--format", "json")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "ok" in {check["status"] for check in json.loads(process.stdout)}
    assert ("interpreter" in process.stderr) == (DEVICE.type == "cpu")


def test_a_kernel_whose_constants_are_a_tuple_is_compiled_too(install, kcli):
    install(mta=dataclasses.replace(scores.plugin, verify_cases=[scores.case.Case(1, 4, 1, dtype="fp16")]))
    (check,) = kcli("verify mta --mode forward --format json").records
    assert (check["status"], check["reason"]) == ("ok", None)


@pytest.mark.parametrize("kernel", KERNELS)
def test_verify_passes(kcli, without_compiling, monkeypatch, kernel):
    if kernel.startswith(("mta", "sparse")) and DEVICE.type == "cpu":  # reruns take the interpreter a minute
        monkeypatch.setattr(Trial, "_rerun", lambda *arguments: True)
    result = kcli(f"verify {kernel} --format json")
    assert result.code == 0, result.out + result.err
    checks = result.records
    passed = {check["params"]["dtype"] for check in checks if check["status"] == "ok"}
    if torch.cuda.is_available():
        assert {check["status"] for check in checks} == {"ok"}
    else:
        assert passed == {"fp16", "fp32"}
        assert all("left for a GPU" in check["reason"] for check in checks if check["status"] != "ok")


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_audit_passes(kcli, kernel):
    findings = kcli(f"verify {kernel} --audit --format json").records
    assert {(finding["dtype"], finding["status"]) for finding in findings} == {
        (dtype, "caught") for dtype in ("fp16", "bf16", "fp32")
    }


@pytest.mark.parametrize(
    "line",
    [
        "decode --batch 3 --kv-len 100 --lengths random --kv-heads 4 --provider kcli,eager,sdpa-unpaged",
        "decode --kv-len 32 --lengths ragged --new-tokens 2 --kv-dtype e5m2 --append --provider eager",
        "prefill --batch 2 --kv-len 50 --decodes 2 --decode-len 9 --heads 8 --write --provider kcli,eager",
        "mla --batch 2 --kv-len 70 --new-tokens 2 --kv-dtype e4m3 --dtype fp16 --provider kcli,eager",
        "prefill --batch 1 --kv-len 50 --heads 8 --head-dim 48 --v-head-dim 32 --write --provider kcli,eager",
        "merge --tokens 40 --in-place --provider kcli,eager,torch.add",
        "merge --tokens 40 --fp8 --prefix-tokens 7 --empty garbage --provider kcli,eager",
        "merge-states --tokens 40 --base2 --provider kcli,eager",
        "shared-prefix --batch 3 --prefix-len 64 --suffix-len 9 --provider kcli,eager",
        "reblock --grid 3x9x10 --heads 2 --context 3 --dtype fp32",
        "sparse --grid 3x9x10 --heads 2 --context 3 --dtype fp16 --provider kcli,eager",
        "mta --seq-len 32 --provider kcli,eager",
        "mta --seq-len 16 --padding 4 --provider eager",
        "mta --seq-len 16 --no-causal-conv --provider eager",
        "mta --seq-len 16 --stride 2 --dilation 2 --sparse --provider eager",
        "mta-attention --batch 1 --seq-len 32 --heads 1 --head-dim 16 --seed 1 --provider eager",
        "mta-attention --batch 1 --seq-len 32 --kv-heads 4 --provider kcli,eager,sdpa",
        "mta-attention --batch 1 --seq-len 32 --queries 6 --no-pre-conv --provider eager,sdpa",
        "mta-attention --batch 1 --seq-len 32 --pattern offset --mode forward --provider eager",
        "mta-attention --batch 1 --seq-len 32 --doc-len 16 --kv-heads 4 --provider eager,sdpa",
        "mta-step --seq-len 32 --kv-heads 4 --provider kcli,eager,sdpa",
    ],
)
def test_bench(kcli, line):
    for row in kcli(f"bench {line} --format json").records:
        interpreted = row["provider"].startswith("kcli") and DEVICE.type == "cpu"
        assert row["status"] == ("skipped" if interpreted else "ok"), row["reason"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("flashinfer", "decode --kv-len 1000 --lengths random --provider flashinfer"),
        (
            "flashinfer",
            "decode --batch 4 --heads 32 --kv-heads 8 --page-size 16 --new-tokens 4 --provider flashinfer",
        ),
        ("colossalai", "decode --kv-len 1000 --lengths random --provider colossalai"),
        ("flashinfer", "merge --tokens 100 --provider flashinfer"),
        ("flashinfer", "merge-states --tokens 100 --provider flashinfer"),
        ("flashinfer", "shared-prefix --batch 5 --prefix-len 64 --lengths random --provider flashinfer"),
        ("vllm", "merge --tokens 100 --fp8 --prefix-tokens 60 --provider vllm-cuda,vllm-triton"),
        ("flashinfer", "decode --batch 2 --heads 48 --kv-heads 8 --page-size 16 --provider flashinfer"),
        (
            "vllm",
            "decode --lengths random --new-tokens 3 --window-left 99 --softcap 9 --provider fa3",
        ),
        ("vllm", "shared-prefix --batch 5 --prefix-len 64 --lengths random --provider fa3"),
        ("vllm", "prefill --decodes 3 --window-left 99 --softcap 9 --provider fa3,vllm-triton"),
        (
            "flashinfer",
            "prefill --kv-len 999 --new-tokens 99 --decodes 3 --lengths random --provider flashinfer",
        ),
        ("flashinfer", "prefill --kv-len 999 --decodes 3 --kv-dtype e4m3 --provider flashinfer"),
        ("flashinfer", "prefill --kv-len 999 --head-dim 512 --provider flashinfer"),
        ("flashinfer", "prefill --kv-len 999 --head-dim 192 --v-head-dim 128 --provider flashinfer"),
        ("flashinfer", "decode --batch 2 --head-dim 512 --provider flashinfer"),
        ("vllm", "mla --batch 5 --kv-len 999 --lengths random --new-tokens 2 --provider flashmla,fa3"),
        ("flashinfer", "mla --batch 5 --kv-len 999 --lengths random --new-tokens 2 --provider flashinfer"),
        ("flashinfer", "mla --batch 5 --kv-len 999 --kv-dtype e4m3 --provider flashinfer"),
        ("torch", "prefill --kv-len 999 --provider cudnn-unpaged"),
        ("liger_kernel", "mta --seq-len 100 --provider liger"),
    ],
)
def test_installed_peers_are_called_rightly(kcli, module, line):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")
    rows = kcli(f"bench {line} --format json").records
    removed = module == "colossalai" and triton.__version__.startswith("3.9")
    assert {row["status"] for row in rows} == {"unsupported" if removed else "ok"}
    paths = [time for row in rows for time in row["extra"].get("paths", {}).values()]
    assert not [time for time in paths if str(time).startswith(("wrong", "crashed"))]


def test_colossalai_is_unsupported_without_block_pointers(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.9.0")
    with pytest.raises(Unsupported, match="block pointers"):
        decode.peers.COLOSSALAI.prepare(**decode.plugin.inputs(decode.case.Case(1, 32), DEVICE))


@pytest.mark.parametrize(
    ("package", "case"),
    [
        (layer, layer.case.Case(2, 20, 4, 2, 8, conv_size=(3, 5), dtype="fp32", layout="projected")),
        (step, step.case.Case(2, 20, 4, 2, 8, (3, 5), dtype="fp32")),
        (scores, scores.case.Case(2, 20, dtype="fp32")),
        (scores, scores.case.Case(2, 21, 4, 6, (3, 5), groups=2, dtype="fp32", stride=2, dilation=(1, 3))),
        (scores, scores.case.Case(1, 9, 2, padding=4, bias=False, causal_conv=False, dtype="fp32")),
    ],
)
def test_convolving_by_slices_is_right(package, case):
    path, tensors = package.plugin.providers["torch.compile"]["slices"], package.plugin.inputs(case, DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(path.run(**path.prepare(**tensors)), package.plugin.reference(**tensors))


def test_our_own_variants_are_no_peers():
    plugins = registry.load_all()[0]
    peers = {p.name for plugin in plugins for p in plugin.providers() if p.role == "peer" and p.spec.triton}
    assert peers == set()


def test_a_decoder_that_spoils_unchecked_sequences_gets_no_time(bench, monkeypatch):
    def spoiling(factor):
        def provider(**inputs):
            out = decode.plugin.reference(**inputs)
            out[1:8] *= factor
            return out

        return provider

    monkeypatch.setitem(decode.inputs._WHOLE_CHECK_ELEMENTS, DEVICE.type, 1 << 18)
    providers = {str(factor): spoiling(factor) for factor in (1, math.nan, 0, 1.01)}
    _, rows = bench(dataclasses.replace(decode.plugin, providers=providers), "--kv-len 32 --dtype fp32")
    assert [row["status"] for row in rows.values()] == ["ok", "wrong", "wrong", "wrong"]


@pytest.mark.parametrize(
    ("package", "case"),
    [
        (decode, decode.case.Case(5, 70, 6, 3, 16, 8, "fp32", "random", return_lse=True)),
        (decode, decode.case.Case(3, 70, 6, 3, 16, 8, "fp32", "edges")),
        (
            decode,
            decode.case.Case(
                5, 70, 6, 3, 16, 8, "fp32", "ragged", return_lse=True, new_tokens=3, window_left=30,
                alibi=True, sinks=True, kv_dtype="e4m3", append=True,
            ),
        ),
        (decode, decode.case.Case(4, 70, 2, 1, 16, 4, "fp32", "random", bad_pages=True)),
        (scores, scores.case.Case(2, 150, dtype="fp32")),
        (scores, scores.case.Case(1, 400, 1, kernel_size=(3, 11), padding=(0, 4), dtype="fp32")),
        (scores, scores.case.Case(2, 150, kernel_size=4, padding=0, dtype="fp32", causal_conv=False)),
        (scores, scores.case.Case(2, 150, padding=7, dtype="fp32")),
        (scores, scores.case.Case(2, 150, padding=7, dtype="fp32", causal_conv=False)),
        (scores, scores.case.Case(1, 20, dtype="fp32")),
        (scores, scores.case.Case(1, 430, 1, stride=3, dilation=2, dtype="fp32", sparse=True)),
        (scores, scores.case.Case(1, 301, 1, stride=2, padding=5, dtype="fp32", causal_conv=False)),
        (layer, layer.case.Case(2, 50, 4, 2, 8, dtype="fp32")),
        (layer, layer.case.Case(2, 50, 2, None, 8, 20, post_conv=False, dtype="fp32")),
    ],
)  # fmt: skip
def test_the_truth_of_a_part_is_that_part_of_the_truth(monkeypatch, package, case):
    monkeypatch.setitem(package.inputs._WHOLE_CHECK_ELEMENTS, DEVICE.type, 0)
    plugin = package.plugin
    trial = Trial(plugin, case, DEVICE, 0, backward=bool(plugin.gradients))
    assert {bool(trial.check(path).part) for path in load_providers(plugin, ["eager"])} == {True}


def test_the_truth_of_a_shared_prefix_part_is_that_part_of_the_truth(monkeypatch):
    monkeypatch.setitem(decode.inputs._WHOLE_CHECK_ELEMENTS, DEVICE.type, 0)
    case = prefix.case.Case(5, 24, 30, 6, 3, 16, 8, "fp32", "edges", return_lse=True)
    (eager,) = load_providers(prefix.plugin, ["eager"])
    assert Trial(prefix.plugin, case, DEVICE, 0, backward=False).check(eager).part


@pytest.mark.parametrize("option", ["--window-left 0", "--softcap 9", "--alibi", "--sinks", "--append"])
def test_a_peer_is_not_raced_without_the_cases_option(kcli, option):
    line = f"bench decode --batch 1 --kv-len 8 {option} --provider sdpa-unpaged --format json"
    (row,) = kcli(line).records
    assert (row["status"], row["reason"][:23]) == ("unsupported", "it is not compared with")


@pytest.mark.parametrize(
    ("options", "pairs"), [({}, 9 + 4 + 5), ({"window_left": 3}, 12), ({"causal": False}, 19)]
)
def test_prefill_counts_the_pairs_that_are_seen(options, pairs):
    case = prefill.case.Case(1, 5, 2, decodes=1, decode_len=9, heads=1, kv_heads=1, head_dim=1, **options)
    assert prefill.case.flops(case) == 4 * pairs


def test_the_shared_prefix_is_stored_once():
    tensors = prefix.plugin.inputs(prefix.case.Case(3, 32, 17, 2, 1, 16), DEVICE)
    table = tensors["block_tables"]
    assert (table[:, :2] == table[0, :2]).all()
    assert len(table.unique()) == 2 + 3 * 2
    assert tensors["seq_lens"].tolist() == [49] * 3


def test_the_full_merge_check_holds_vllms_grid():
    grid = [case for case in merge.plugin.full_cases if case == merge.case.Case(*astuple(case)[:4])]
    assert len(set(grid)) == 648
    tensors = merge.plugin.inputs(grid[0], DEVICE)
    empty = [tensors[name].isposinf() for name in ("prefix_lse", "suffix_lse")]
    assert all(0.07 < side.float().mean() < 0.13 for side in empty)
    assert not (empty[0] & empty[1]).any()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("decode --new-tokens 0", "--new-tokens is 0"),
        ("decode --window-left -1", "--window-left is -1"),
        ("decode --softcap 0", "--softcap is 0"),
        ("decode --interface colossalai --window-left 0", "--window-left cannot go with --interface"),
        ("decode --interface colossalai-chunked --head-dim 20", "needs a multiple of 8"),
        ("prefill --new-tokens 5000", "--new-tokens is 5000, but must be at most --kv-len 4096"),
        ("prefill --no-causal --alibi", "cannot go with --no-causal"),
        ("prefill --batch 0", "--batch is 0"),
        ("prefill --v-head-dim 513", "--v-head-dim is 513, but must be at most 512"),
        ("shared-prefix --head-dim 512", "--head-dim is 512, but must be at most 256"),
        ("mla --latent-dim 576", "--latent-dim is 576, but must be at most 512"),
        ("mla --rotary-dim 128", "--rotary-dim is 128"),
        ("merge --fp8 --in-place", "cannot go with --in-place"),
        ("merge --prefix-tokens -1", "--prefix-tokens is -1"),
        ("mta-attention --conv-size 6x10", "must be odd"),
        ("mta-attention --kv-heads 3", "--kv-heads is 3"),
        ("mta-attention --queries 4096", "--queries is 4096"),
        ("mta-step --seq-len 1", "--seq-len is 1"),
        ("mta-step --kv-heads 3", "--kv-heads is 3"),
        ("reblock --grid 1x7x9", "--grid has 63 tokens"),
        ("reblock --grid 8x0x8", "--grid is 8x0x8"),
        ("reblock --head-dim 32", "--head-dim is 32"),
        ("reblock --dinov2-layer 12", "--dinov2-layer is 12, but must be from 0 to 11"),
        ("reblock --photo a.jpg", "--photo needs --dinov2-layer"),
        ("sparse --max-error 5", "--max-error is 5"),
        ("sparse --density 0", "--density is 0"),
        ("sparse --density 10", "--density is 10"),
        ("merge-states --states 0", "--states is 0"),
        ("shared-prefix --prefix-len 100", "multiple of --page-size 16"),
        ("shared-prefix --page-size 0", "--page-size is 0"),
        ("shared-prefix --suffix-len 0", "--suffix-len is 0"),
    ],
)
def test_a_bad_case_is_named(kcli, line, message):
    result = kcli(f"bench {line}")
    assert result.code == 2
    assert message in result.err
