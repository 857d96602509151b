"""`kcli tune`, with a real worker."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kcli.benchmark import clocks, paired
from kcli.benchmark.paired import Ratio
from kcli.core import registry
from kcli.core.configs import Site, winners
from kcli.core.errors import InputError
from kcli.kernels.paged.decode.config import DecodeConfig
from kcli.kernels.paged.scatter import ScatterConfig
from kcli.sweep.messages import Fault
from kcli.sweep.supervisor import WorkerLost
from kcli.tune import storing
from kcli.tune.candidates import HEURISTIC, Knob, Moves, check_space, parse_start
from kcli.tune.messages import Ground, Outcome
from kcli.tune.search import Search
from tests.support import DEVICE

SPACE = {
    DecodeConfig: {"block_n": [16, 32, 64], "num_warps": [2, 4, 8]},
    ScatterConfig: {"num_warps": [1, 4]},
}
SITE = Site(DecodeConfig, "batch=1")
SITES = {SITE: DecodeConfig(16, 32, 32, 4, 256, 4, 3, 255)}


@pytest.fixture
def file(tmp_path, monkeypatch, forked_workers):
    monkeypatch.setattr(
        clocks.CpuClock, "cache_bytes", clocks.CpuClock.cache_bytes
    )  # the plugin changes both
    monkeypatch.setattr(paired, "_SECONDS", paired._SECONDS)
    return shutil.copy(Path(__file__).with_name("hilly.py"), tmp_path)


def test_a_winner_that_is_wrong_in_another_call_that_would_take_it_is_not_stored(file, kcli):
    records = kcli(f"tune {file} --rows 9 --start tile=32,stages=2 --time 0.1 --format json").records
    assert (records[1]["status"], records[1]["reason"][:17]) == ("wrong", "at rows=9 width=7")
    assert list(Path(os.environ["KCLI_TUNED"]).rglob("*.json")) == []


def test_the_best_right_config_is_stored_and_then_taken(file, kcli):
    result = kcli(f"tune {file} --start hazard=wrong --format json")
    assert result.code == 0, result.err
    finalists = {record["role"]: record for record in result.records}
    assert (finalists["start"]["status"], finalists["best"]["is_stored"]) == ("wrong", True)
    assert finalists["best"]["ratio"] < 0.5

    (stored,) = Path(os.environ["KCLI_TUNED"]).glob("*/triton-*/hilly.json")
    (winner,) = json.loads(stored.read_text())["winners"]
    assert (winner["config"], winner["problem"]) == ("hilly.Config", "rows=8")
    config_for = registry.load(file).spec.providers["ours"].__globals__["config_for"]
    assert [config_for(torch.empty(rows, device=DEVICE)) for rows in (8, 9)] == [
        (32, 2, "none"),
        (16, 1, "none"),
    ]
    assert "had stored winners" in kcli(f"bench {file}").out


@pytest.mark.parametrize("count", [1, 2])
def test_a_race_of_the_heuristic_alone_still_times_it(count):
    assert not paired.is_settled([None] * count, rounds=0, seconds=0)
    assert not paired.is_screened([None] * count, rounds=0, seconds=0)


class ScriptedWorker:
    """Each doubling away from block_n 64 and 2 warps costs a tenth, and 8 warps kill it."""

    def ask(self, heat, report):
        times = []
        for position, candidate in enumerate(heat.candidates):
            config = SITES[SITE]._replace(**{knob.field: value for knob, value in candidate})
            if config.num_warps == 8 and position not in heat.stopped:
                raise WorkerLost(Fault("crashed", "it died"), (str(position), None))
            times.append(1.1 ** ((64 // config.block_n).bit_length() + config.num_warps.bit_length()))
        return [
            Outcome(*heat.stopped[position])
            if position in heat.stopped
            else Outcome("ok", None, time, Ratio(*[time / times[0]] * 3))
            for position, time in enumerate(times)
        ]


@pytest.mark.parametrize(("deadline", "ran_out"), [(float("inf"), False), (0, True)])
def test_one_round_combines_gains_and_survives_a_candidate_that_kills_the_worker(deadline, ran_out):
    search = Search(ScriptedWorker(), {}, "forward", Moves(SPACE, SITES), print)
    best = search.best_from(HEURISTIC, deadline)
    assert ({knob.field: value for knob, value in best}, search.ran_out) == (
        {"block_n": 64, "num_warps": 2},
        ran_out,
    )
    assert search.tried[frozenset({(Knob(SITE, "num_warps"), 8)})] == Outcome("crashed", "it died")


def test_storing_keeps_other_calls_winners_and_an_unusable_file():
    file = winners.winners_file(os.environ["KCLI_TUNED"], DecodeConfig, DEVICE)
    file.path.parent.mkdir(parents=True)
    file.path.write_text("typed by hand")
    first, second = (
        Ground({site: None}, SPACE, {DecodeConfig: file}) for site in (SITE, SITE._replace(problem="batch=2"))
    )
    for ground in (first, second):
        storing.store(ground, {site: {"block_n": 64} for site in ground.sites}, "", print)
    assert Path(f"{file.path}.old").read_text() == "typed by hand"
    assert storing.stored_candidate(first) == {(Knob(SITE, "block_n"), 64)}
    storing.store(first, {}, "", print)
    assert [winner.problem for winner in file.read()] == ["batch=2"]


def test_a_start_names_a_field_of_all_configs_or_of_one():
    assert parse_start(["num-warps=2, DecodeConfig.maxnreg=none"], SPACE) == {
        (DecodeConfig, "num_warps"): 2,
        (ScatterConfig, "num_warps"): 2,
        (DecodeConfig, "maxnreg"): None,
    }


@pytest.mark.parametrize(
    ("refused", "cause"),
    [
        (lambda: parse_start(["block_n"], SPACE), "takes FIELD=VALUE"),
        (lambda: parse_start(["block_n=48"], SPACE), "must be one of 16, 32"),
        (lambda: parse_start(["blok_n=16"], SPACE), "unknown field 'blok_n'"),
        (lambda: check_space({SimpleNamespace: {}}), "no named tuple"),
        (lambda: check_space({DecodeConfig: {"tile": [1]}}), "has no field tile"),
    ],
)
def test_a_bad_start_or_space_is_refused(refused, cause):
    with pytest.raises(InputError, match=cause):
        refused()
