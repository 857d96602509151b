import dataclasses
import json
import sys

import pytest

from kcli.core.errors import InputError
from kcli.core.models import MODELS, find_model, find_models
from tests.kcli import toy

LLAMA = {
    "model_type": "llama",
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


GEMMA_3_12B = {
    "hidden_size": 3840,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "sliding_window": 1024,
}
DBRX = {"model_type": "dbrx", "d_model": 6144, "n_heads": 48, "attn_config": {"kv_n_heads": 8}}
DEEPSEEK = {"model_type": "deepseek_v3", "head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"model_type": "gpt2"}, {"heads": 12, "kv_heads": 12, "head_dim": 64, "dtype": "bf16"}),
        (
            {"model_type": "gemma3", "text_config": GEMMA_3_12B, "dtype": "float16"},
            {"heads": 16, "kv_heads": 8, "head_dim": 256, "dtype": "fp16", "window_left": 1023},
        ),
        (DBRX, {"heads": 48, "kv_heads": 8, "head_dim": 128, "window_left": None, "sinks": False}),
        ({"model_type": "gemma2"}, {"softcap": 50.0, "window_left": 4095}),
        ({"model_type": "gpt_oss"}, {"head_dim": 64, "sinks": True, "window_left": 127}),
        ({"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False}, {"window_left": None}),
        ({"model_type": "gpt_bigcode"}, {"kv_heads": 1}),
    ],
)
def test_decoding_takes_each_familys_own_attention(kcli, config, swept, content, expected):
    config.write_text(json.dumps(content))
    assert kcli(f"sweep decode --model {config} --kv-len 8").code == 0
    ((_, case),) = swept
    assert {name: getattr(case, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("content", "kernel", "message"),
    [
        (DEEPSEEK, "decode", "it decodes with latent attention, so ask for the kernel mla"),
        (
            DEEPSEEK | {"index_topk": 2048},
            "mla",
            "sets no --latent-dim, since kcli cannot map an attention with index_topk",
        ),
        (LLAMA, "mla", "it has no latent attention, so ask for the kernel decode"),
        ({"model_type": "bloom"}, "decode", "with alibi"),
        ({"model_type": "mamba"}, "decode", "no num_attention_heads"),
        ({"model_type": "gemma2"}, "shared-prefix", "needs --window-left, which shared-prefix does not have"),
    ],
)
def test_what_cannot_be_mapped_is_refused_by_name(kcli, config, content, kernel, message):
    config.write_text(json.dumps(content))
    result = kcli(f"bench {kernel} --model {config}")
    assert (result.code, message in result.err) == (2, True), result.err


@pytest.mark.parametrize("by_name", [True, False])
def test_a_latent_model_goes_to_the_kernels_that_it_uses(kcli, config, swept, by_name):
    config.write_text(json.dumps(DEEPSEEK))
    result = kcli(f"sweep --all --model {'deepseek_v3' if by_name else config} --sweep-mode model_config")
    cases = {type(case).__module__.split(".")[3]: case for _, case in swept}
    assert not {"decode", "prefix"} & set(cases)
    assert "Left out, since decode does not take" in result.err
    assert (cases["mla"].heads, cases["mla"].latent_dim, cases["mla"].rotary_dim) == (128, 512, 64)
    assert (cases["prefill"].kv_heads, cases["prefill"].head_dim, cases["prefill"].v_head_dim) == (
        128,
        192,
        128,
    )


def test_only_a_size_that_the_kernel_needs_is_refused(install, kcli, config, swept):
    config.write_text(json.dumps(LLAMA | {"v_head_dim": 64}))
    assert kcli(f"sweep merge --model {config} --tokens 8").code == 0
    assert kcli(f"sweep decode --model {config} --kv-len 8 --kv-heads 1").code == 0
    assert [case.head_dim for _, case in swept] == [64, 64]
    install(toy=toy.plugin(for_model=lambda model: {"width": 2 * model.kv_heads}))
    assert "v_head_dim" in kcli(f"bench toy --model {config}").err


def test_a_config_needs_the_extra(config, monkeypatch):
    config.write_text(json.dumps(LLAMA))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="extra `models`"):
        find_model(str(config))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("", "not valid JSON"),
        ('{"hidden_size": 64,\n}', "line"),
        ("[]", "one JSON object"),
        ('{"hidden_size": 64}', "no model_type"),
        ('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}', "own code is never run"),
        (json.dumps(LLAMA | {"num_attention_heads": "32"}), "transformers refuses it"),
        (json.dumps(LLAMA | {"vocab_size": 0}), "vocab_size is 0"),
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

    def run(self, kernel, series, *_):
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
