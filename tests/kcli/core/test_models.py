import dataclasses
import json

import pytest

from kcli.core.errors import InputError
from kcli.core.models import MODELS, find_model, find_models
from tests.kcli import toy

LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "llama_3_8b").mkdir()
    return tmp_path / "llama_3_8b" / "config.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_is_the_same_model(config, encoding):
    config.write_text(json.dumps(LLAMA, indent=2), encoding, newline="\r\n")
    assert find_models([f"{config}, {config.parent}", "Llama-3-8B"]) == [MODELS["llama_3_8b"]]


@pytest.mark.parametrize(
    ("content", "sizes"),
    [
        ({"n_embd": 768, "n_head": 12, "n_positions": 1024}, (12, 12, 64, 1024, "bf16")),
        ({"text_config": LLAMA | {"head_dim": 256}, "dtype": "float16"}, (32, 8, 256, 8192, "fp16")),
        (LLAMA | {"hidden_size": 7168, "v_head_dim": 128, "head_dim": None}, (32, 8, 128, 8192, "bf16")),
        (LLAMA | {"num_key_value_heads": None, "multi_query": True}, (32, 1, 128, 8192, "bf16")),
    ],
)
def test_other_families_name_their_sizes_otherwise(config, content, sizes):
    config.write_text(json.dumps(content))
    model = find_model(str(config))
    assert (model.heads, model.kv_heads, model.head_dim, model.positions, model.dtype) == sizes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("", "not valid JSON"),
        ('{"hidden_size": 64,\n}', "line"),
        ("[]", "one JSON object"),
        ('{"hidden_size": 64}', "no num_attention_heads"),
        (json.dumps(LLAMA | {"num_attention_heads": "32"}), 'num_attention_heads is "32"'),
        (json.dumps(LLAMA | {"num_attention_heads": 0}), "num_attention_heads is 0"),
        (json.dumps(LLAMA | {"num_key_value_heads": 5}), "does not divide"),
    ],
)
def test_a_bad_config_is_named_with_its_cause(config, content, message):
    if content is not None:
        config.write_text(content)
    with pytest.raises(InputError, match=f"config.json.*{message}"):
        find_model(str(config))


def test_bench_takes_a_model_and_typed_options_win(kcli, config):
    config.write_text(json.dumps(LLAMA | {"torch_dtype": "float64"}))
    line = f"bench decode --model {config} --kv-len 8 --batch 1 --provider eager --format json"
    assert "with llama_3_8b, --dtype" in kcli(line).err
    (row,) = kcli(f"{line} --dtype fp32").records
    assert [row["params"][name] for name in ("heads", "kv_heads", "dtype")] == [32, 8, "fp32"]
    assert row["extra"]["model"] == "llama_3_8b"


def test_a_plugin_without_models_says_so(install, kcli):
    install(toy=toy.plugin())
    assert "toy takes no model" in kcli("bench toy --model llama_3_8b").err


@pytest.fixture
def swept(monkeypatch):
    """The kernels and cases that sweeps plan, in place of running them."""
    planned = []

    def run(self, kernel, series):
        planned.extend((kernel.name, case) for each in series for case in each.cases)

    monkeypatch.setattr("kcli.sweep.run.Sweep.run", run)
    return planned


@pytest.mark.parametrize(
    "line",
    ["bench --model llama_3_8b", "sweep --model llama_3_8b --bt 128", "sweep --sweep-mode model_config"],
)
def test_among_all_kernels_one_without_models_is_left_out(install, kcli, swept, line):
    sized = toy.plugin(for_model=lambda model: {"width": model.heads}, length_axis="rows")
    install(plain=toy.plugin(), sized=sized)
    result = kcli(f"{line} --all --format json")
    assert result.code == 0
    assert {row["kernel"] for row in result.records} | {name for name, _ in swept} == {"sized"}
    assert "Left out plain" in result.err


def test_fields_named_like_newer_options_keep_working(bench, kcli, swept):
    fields = [("model", str, "small"), ("grid", int, 1), ("output", int, 1)]
    case = dataclasses.make_dataclass("Case", fields, bases=(toy.Case,), frozen=True)
    _, rows = bench(toy.plugin(case=case, verify_cases=[case()]), "--model big --grid 2")
    assert [rows["ours"]["params"][name] for name in ("model", "grid")] == ["big", 2]
    assert kcli("sweep toy --grid 2,3").code == 0
    assert [case.grid for _, case in swept] == [2, 3]
    bench(toy.plugin(case=case, verify_cases=[case()], grids={"named": {"rows": [1]}}))
    assert "field grid collides" in kcli("sweep toy").err
