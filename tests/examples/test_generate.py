"""The generation example, with tiny random models."""

import runpy
import sys

import pytest
import torch

from tests.support import DEVICE, ROOT

EXAMPLE = ROOT / "examples" / "generate.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def tiny_model(family, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        family, vocab_size=50, hidden_size=64, intermediate_size=64, num_hidden_layers=2, head_dim=16,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3, eos_token_id=None, **options,
    )  # fmt: skip
    return AutoModelForCausalLM.from_config(config).to(DEVICE).eval()


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("mistral", {"sliding_window": 4})])
def test_greedy_tokens_equal_those_of_transformers(example, family, options):
    model = tiny_model(family, **options)
    prompts = [torch.randint(3, 50, (length,)).tolist() for length in (15, 1, 6)]
    second_token = example["generate_with_transformers"](model, prompts[1], 2)[1]
    model.generation_config.eos_token_id = second_token  # so that one sequence ends early
    expected = [example["generate_with_transformers"](model, prompt, 4) for prompt in prompts]
    assert min(map(len, expected)) < max(map(len, expected)) == 4
    assert example["generate"](model, prompts, 4) == expected


def test_the_command_on_a_folder(example, tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(n): n for n in range(50)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    tiny_model("llama").save_pretrained(tmp_path)
    options = ["--model", str(tmp_path), "--new-tokens", "2", "--check"]
    monkeypatch.setattr(sys, "argv", ["generate.py", "7 8 9", "4", *options])
    example["main"]()
    assert "All 4 tokens equal transformers' own" in capsys.readouterr().out
