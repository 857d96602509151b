"""`--timing graph`."""

import pytest
import torch

from tests.kcli import toy

pytestmark = pytest.mark.gpu


def skips_captures(x, kept={}):  # noqa: B006
    out = kept.setdefault(x.shape, torch.empty_like(x))
    return out if torch.cuda.is_current_stream_capturing() else torch.tanh(x, out=out)


def breaks_captures(x):
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    return x.tanh()


def test_only_what_a_graph_really_holds_is_timed(bench):
    providers = {
        "ours": toy.reference,
        "waits": lambda x: x.tanh() * (1 + 0 * x.sum().item()),
        "breaks": breaks_captures,
        "skips": skips_captures,
        "last": toy.reference,
    }
    _, rows = bench(toy.plugin(providers), "--timing graph")
    assert [row["status"] for row in rows.values()] == ["ok", "unsupported", "unsupported", "wrong", "ok"]
    assert (rows["ours"]["timing_method"], rows["ours"]["host_us"]) == ("cuda-events/graph/cold-l2", None)
    assert "replays" in rows["skips"]["reason"]


def test_a_backward_pass_that_reuses_its_saved_tensors_memory_is_right(kcli):
    (row,) = kcli("bench mta --mode backward --provider eager --timing graph --format json").records
    assert row["status"] == "ok"


@pytest.mark.parametrize("line", ["decode --kv-len 1024", "mta --seq-len 2048"])
def test_a_replay_takes_about_as_long_as_the_launches(line, kcli):
    eager, graph = (
        kcli(f"bench {line} --provider kcli --timing {t} --format json").records for t in ("eager", "graph")
    )
    assert [row["median_us"] for row in graph] == pytest.approx([row["median_us"] for row in eager], rel=0.25)
