"""The kernels take a stored winner, and name a file that they cannot use."""

import json
import os

import pytest
import torch

from kcli.kernels import MultiTokenAttention, paged_attention
from kcli.kernels.paged.decode.config import DecodeConfig, decode_config
from kcli.kernels.paged.prefill.config import PrefillConfig
from kcli.kernels.runtime import winners
from kcli.kernels.runtime.config import override, watched_sites
from tests.kernels.paged.support import make
from tests.support import DEVICE


def chosen(batch=3):
    inputs = make([9] * batch)
    return decode_config(inputs["q"], inputs["v_cache"], 16, False)


@pytest.fixture
def store(monkeypatch):
    """Stores a winner for the site of this type that a call meets."""
    folder = os.environ["KCLI_TUNED"]

    def store(config_type, call, **fields):
        with monkeypatch.context() as patch, watched_sites() as sites:
            patch.setenv("KCLI_TUNED", "off")
            call()
        (site,) = (site for site in sites if site.config_type is config_type)
        file = winners.winners_file(folder, config_type, DEVICE)
        file.path.parent.mkdir(parents=True)
        file.path.write_text(
            file.as_text([winners.Winner(winners.type_name(config_type), site.problem, fields, "")])
        )
        return file.path, sites[site]

    return store


def test_a_winner_serves_calls_like_its_own_and_gives_way_to_an_override(store, monkeypatch, caplog):
    _, default = store(DecodeConfig, chosen, num_stages=7)
    assert chosen() == chosen(batch=4) == default._replace(num_stages=7)
    assert chosen(batch=5).num_stages == default.num_stages
    with override(DecodeConfig, num_stages=1):
        assert chosen().num_stages == 1
    monkeypatch.setenv("KCLI_TUNED", "OFF")
    assert (chosen(), caplog.text) == (default, "")


def edited(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def replaced(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_text(path.read_text()[:50]), "it is broken"),
        (lambda path: path.write_bytes(b"\xff\x00\xfe"), "kcli ignores"),
        (lambda path: path.write_text("[]"), "it is broken"),
        (edited(winners=[{"config": "x"}]), "it is broken"),
        (edited(winners=[dict.fromkeys(winners.Winner._fields, 1)]), "it is broken"),
        (edited(source_hash="0123"), "its source_hash is 0123"),
        (edited(gpu="Another"), "its gpu is Another"),
        (replaced('"num_stages": 7', '"num_stages": 70'), "num_stages is 70"),
        (replaced("num_stages", "stages"), "has no field stages"),
        (lambda path: path.parent.rename(path.parent.with_name("triton-3.0.0")), "this is Triton"),
    ],
)
def test_a_broken_or_outdated_file_is_named_once_and_ignored(damage, cause, store, caplog):
    path, default = store(DecodeConfig, chosen, num_stages=7)
    damage(path)
    assert chosen() == chosen() == default
    (message,) = caplog.messages
    assert cause in message and str(path.parents[1]) in message


def test_a_file_that_windows_saved_is_taken(store):
    path, _ = store(DecodeConfig, chosen, num_stages=7)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert chosen().num_stages == 7


def test_a_batch_invariant_call_takes_no_winner(store):
    inputs = make([9])
    inputs["cu_seqlens_q"] = inputs["seq_lens"].new_tensor([0, 1])
    store(PrefillConfig, lambda: paged_attention(**inputs), block_n=16)
    for invariant in (False, True):
        with watched_sites() as sites:
            paged_attention(**inputs, batch_invariant=invariant)
        (config,) = (config for site, config in sites.items() if site.config_type is PrefillConfig)
        assert (config.block_n == 16) != invariant


def test_the_configs_of_one_convolution_win_together():
    """Or else a winner could meet a tile with which it does not fit."""
    layer = MultiTokenAttention(2, 4, 2, stride=2, device=DEVICE)
    with watched_sites() as sites:
        layer(torch.randn(1, 2, 18, 18, device=DEVICE, requires_grad=True)).sum().backward()
    fit_any_tile = ("RowStatsConfig", "SumConfig")
    problems = [site.problem for site in sites if site.config_type.__name__ not in fit_any_tile]
    assert sorted(map(problems.count, set(problems))) == [2, 3]
