"""The Llama of examples/train_mta.py, in the real transformers."""

import importlib.util
import sys

import pytest
import torch

from tests.support import DEVICE, ROOT


@pytest.fixture
def example(monkeypatch):
    spec = importlib.util.spec_from_file_location("train_mta", ROOT / "examples" / "train_mta.py")
    monkeypatch.setitem(sys.modules, "train_mta", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@torch.no_grad()
def test_it_starts_as_the_plain_model_and_keeps_trained_weights(example, tmp_path):
    (plain := example.small_llama().to(DEVICE)).save_pretrained(tmp_path / "plain")
    model = example.MTALlama.from_pretrained(tmp_path / "plain").to(DEVICE)
    tokens, positions = torch.tensor([[[5, 6, 7]], [[0, 0, 1]]], device=DEVICE)
    packed = model(tokens, position_ids=positions).logits
    torch.testing.assert_close(packed[:, 1:], plain(tokens[:, 1:]).logits)

    for weight in model.parameters():
        weight += torch.randn_like(weight)
    model.save_pretrained(tmp_path / "trained")
    loaded = example.MTALlama.from_pretrained(tmp_path / "trained").to(DEVICE)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@torch.no_grad()
def test_its_cached_steps_generate_what_whole_passes_do(example):
    model = example.MTALlama(example.small_llama().config).to(DEVICE).eval()
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    prompts = [[3, 4, 5, 6], [7]]
    for prompt, new in zip(prompts, example.generate(model, prompts, 20), strict=True):
        logits = model(torch.tensor([prompt + new[:-1]], device=DEVICE)).logits
        assert logits[0, len(prompt) - 1 :].argmax(1).tolist() == new


@pytest.mark.parametrize(
    ("line", "copied"),
    [
        ("--steps 1 --batch 1 --seq-len 4 --longest 2", " of 1"),
        pytest.param("", "16 of 16", marks=pytest.mark.gpu),
    ],
)
def test_it_trains_saves_loads_and_generates(example, capsys, line, copied):
    example.main(line.split())
    assert f"{copied} new documents" in capsys.readouterr().out
