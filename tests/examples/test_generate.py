"""The generation example, with a tiny random model."""

import runpy
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kcli.integrations.transformers import attention
from tests.kcli.integrations.models import VOCABULARY, tiny_model
from tests.support import ROOT


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    tiny_model("llama").save_pretrained(tmp_path)
    options = ["--model", str(tmp_path), "--new-tokens", "2", "--check"]
    monkeypatch.setattr(sys, "argv", ["generate.py", "7 8 9", "4", *options])
    return runpy.run_path(str(ROOT / "examples" / "generate.py"))["main"]


def test_the_command_on_a_folder(run_example, capsys):
    run_example()
    assert "All 4 tokens equal transformers' own" in capsys.readouterr().out


def test_its_check_finds_a_wrong_kernel(run_example, monkeypatch):
    monkeypatch.setattr(attention, "paged_decode", lambda q, *tensors, **options: q)
    with pytest.raises(SystemExit, match="transformers gives other tokens"):
        run_example()
