"""--cases, and exact lengths."""

import random
import re

import pytest

from kcli.core import registry
from kcli.core.case_files import read_cases
from kcli.core.errors import InputError
from kcli.core.providers import load_providers
from kcli.correctness.trial import Trial
from kcli.plugins.paged.decode.case import Case
from kcli.sweep.plan import Request, plan
from tests.kcli import toy
from tests.support import DEVICE, ROOT

CASES = [Case(kv_len=2048, alibi=True, scale=0.125), Case(lengths=(17, 4000, 0), dtype="bf16")]
CSV = "kv_len,alibi,scale,lengths,dtype\n2048,true,0.125,,\n,,,17x4000x0,bf16\n"
JSONL = '{"kv_len": 2048, "alibi": true, "scale": 0.125}\n'
JSONL += '{"lengths": [17, 4000, 0], "dtype": "bf16", "scale": null}\n'


@pytest.fixture
def read(tmp_path):
    def read(content, **typed):
        (tmp_path / "cases").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cases(tmp_path / "cases", Case, typed, {})

    return read


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace("\n", "\r"),
        CSV.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CSV.replace(",", ";").replace(".", ",").replace("true", "TRUE"),
        "Batch shapes, by dtype,,,\n,,,,\n" + CSV + ",,,,\n\n",
        CSV.replace("\n", ",,\n"),
        CSV.replace("kv_len,alibi", "KV len, --alibi").replace("2048", " 2k "),
        CSV.replace("2048", "2048.0").replace("bf16", "torch.bfloat16"),
        CSV.replace("17x4000x0", '"[17, 4000, 0]"'),
        CSV.replace("17x4000x0", '"17,4000,0"'),
        CSV + CSV,
        CSV.replace("\n", ",Notes,# seen\n", 1).replace(",\n", ",,a,1\n").replace("bf16", "bf16,b,2"),
        JSONL.replace("[17, 4000, 0]", '[17.0, "4000", 0]'),
        JSONL,
        JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
        JSONL.replace("2048", '"2k"').replace("kv_len", "kv-len"),
        "[\n" + JSONL.replace("\n", ",\n", 1).replace(", ", ",\n ") + "]\n",
    ],
)
def test_every_spelling_gives_the_same_cases(content, read):
    assert read(content) == CASES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CSV + "-1,,,,\n", "line 4: --kv-len is -1"),
        ("Title\n\n" + CSV.replace("bf16", "int8"), "line 5: --dtype: unknown value 'int8'"),
        (CSV.replace("alibi", "alibis"), "line 2: unknown field 'alibis': did you mean 'alibi'?"),
        (CSV.replace("alibi", "kv-len"), "line 2: it has kv_len twice"),
        (CSV.replace("2048", '"2,048"'), "line 2: --kv-len is '2,048', which is ambiguous"),
        (CSV.replace("17x4000x0", '"17,400"'), "line 3: --lengths is '17,400', which is ambiguous"),
        (CSV.replace("17x4000x0", "17,4000,0"), "line 3: it has 7 cells"),
        (CSV.replace("2048", "20.5"), "line 2: --kv-len is '20.5'"),
        ("batch,lengths\n3,5x6\n", "line 2: --batch is 3, but --lengths make it 2"),
        ("lengths\n0x0\n", "line 2: --lengths are all 0"),
        ("2048,4\n", "no line names the columns"),
        ("kv_len\n", "holds no cases"),
        ("dtype\né\n".encode("cp1252"), "not UTF-8"),
        (JSONL + '\n{"batch": 2\n{"batch": 3}', "line 4: it is not JSON"),
        (JSONL + "3", "line 3: a case must be an object"),
        (JSONL + '{"batch": true}', "line 3: --batch is 'true'"),
        ('{"batch": 1, "batch": 2}', "line 1: it has a field twice"),
        ('[{"batch": 1},', "its list has no end"),
    ],
)
def test_a_bad_row_is_named_by_its_line(content, cause, read):
    with pytest.raises(InputError) as caught:
        read(content)
    assert cause in str(caught.value)


def test_the_manuals_file(tmp_path):
    (text,) = re.findall(r"```csv\n(.*?)```", (ROOT / "docs/toolkit/commands.md").read_text(), re.DOTALL)
    (tmp_path / "batches.csv").write_text(text)
    found = read_cases(tmp_path / "batches.csv", registry.load("prefill").spec.case, {}, {})
    assert [(case.batch, case.kv_len, case.new_tokens) for case in found] == [
        (4, 12000, (1, 1, 880, 512)),
        (2, 300, None),
    ]


def test_an_option_changes_every_row(read):
    assert [case.dtype for case in read(CSV, dtype="fp32")] == ["fp32", "fp32"]


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_command_runs_the_files_cases(command, install, kcli, tmp_path):
    install(toy=toy.plugin())
    (tmp_path / "cases.csv").write_text("rows,width\n3,5\n4,\n")
    records = kcli(f"{command} toy --cases {tmp_path}/cases.csv --format json").records
    assert [(r["params"]["rows"], r["params"]["width"], r["status"]) for r in records] == [
        (3, 5, "ok"),
        (4, 64, "ok"),
    ]


def test_a_sweep_takes_them_with_each_value_of_a_list():
    request = Request(typed={"heads": [4, 8]}, listed=CASES)
    found = [
        case for series in plan(registry.load("decode"), request, DEVICE, print) for case in series.cases
    ]
    assert [(case.heads, case.kv_len) for case in found] == [(4, 2048), (4, 4000), (8, 2048), (8, 4000)]


@pytest.mark.parametrize("name", ["decode", "prefill", "mla", "shared-prefix"])
def test_a_paged_kernel_replays_exact_lengths(name):
    rng, spec = random.Random(name), registry.load(name).spec
    lengths = (rng.randint(1, 70), 0, *(rng.randint(0, 70) for _ in range(3)))
    queries = tuple(rng.randint(0, length) for length in lengths)
    sizes = {"latent_dim": 32, "rotary_dim": 16} if name == "mla" else {"kv_heads": 1, "head_dim": 16}
    sizes |= {"prefill": {"new_tokens": queries}, "shared-prefix": {"prefix_len": 32}}.get(name, {})
    case = spec.case(lengths=lengths, heads=2, dtype="fp16", **sizes)
    trial = Trial(spec, case, DEVICE, 0, backward=False)
    inputs = trial.answers.inputs
    assert tuple((inputs["seq_lens"] - sizes.get("prefix_len", 0)).tolist()) == lengths
    assert name != "prefill" or tuple(inputs["cu_seqlens_q"].diff().tolist()) == queries
    assert trial.check(load_providers(spec)[0]).margin > 0
    assert spec.bytes_moved(case) < spec.bytes_moved(
        spec.case(lengths=(70,) * 5, heads=2, dtype="fp16", **sizes)
    )
