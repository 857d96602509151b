import os
import shutil

import pytest

from kcli.benchmark.clocks import CudaClock
from tests.kcli.results.test_store import RELEASED
from tests.kcli.stored import row, store


@pytest.fixture
def compared(kcli):
    def run(before, after, options=""):
        store(before, "old")
        store(after, "new")
        result = kcli(f"compare old new --format json {options}")
        return result.code, [record["verdict"] for record in result.records or ()] or result.err

    return run


@pytest.mark.parametrize(
    ("after", "code", "verdict"),
    [
        ({"median": 101}, 0, "same"),
        ({"median": 105}, 1, "slower"),
        ({"median": 95}, 0, "faster"),
        ({"median": 103}, 0, "unclear"),
        ({"median": 105, "noise": 0.2}, 0, "unclear"),
        ({"median": 200, "noise": 0.2}, 1, "slower"),
        ({"median": 110, "flags": ["throttled"]}, 2, "throttled"),
        ({"median": 1000, "flags": ["throttled"]}, 1, "slower"),
        *(({"status": status}, 1, "broken") for status in ("unsupported", "missing", "skipped", "oom")),
        ({"median": 110, "samples_us": []}, 1, "slower"),
        ({"samples_us": [], "p20_us": 120.0, "p80_us": 80.0}, 0, "unclear"),
        ({"status": "wrong"}, 1, "broken"),
        ({"status": "timeout"}, 1, "broken"),
    ],
)
def test_verdicts(compared, after, code, verdict):
    assert compared([row()], [row(seed=1, **after)]) == (code, [verdict])


@pytest.mark.parametrize(
    ("before", "after", "card", "verdict"),
    [
        (9.55, 10.09, "a", "unclear"),  # these four were measured on the same code
        (32.65, 34.32, "a", "unclear"),
        (37.51, 39.3, "a", "unclear"),
        (174.4, 181.5, "b", "unclear"),
        (174.4, 181.5, "a", "slower"),
        (174.4, 190.0, "b", "slower"),
        (60.0, 63.0, "a", "slower"),
        (2.0, 2.3, "a", "slower"),
    ],
)
def test_drift_between_gpu_runs_is_no_change_in_either_direction(
    compared, kcli, before, after, card, verdict
):
    old, new = (
        [row(median, noise=0, timing_method=CudaClock.method, extra={"card": name})]
        for median, name in ((before, "a"), (after, card))
    )
    assert compared(old, new)[1] == [verdict]
    assert kcli("compare new old --format json").records[0]["verdict"] == verdict.replace("slower", "faster")


def test_a_mended_case_is_no_regression(compared):
    assert compared([row(status="crashed")], [row()]) == (0, ["fixed"])


@pytest.mark.parametrize("noise", [0.005, 0.05, 0.2])
def test_noise_alone_is_never_called_a_change(compared, noise):
    before, after = ([row(length=n, noise=noise, seed=2 * n + side) for n in range(100)] for side in (0, 1))
    code, verdicts = compared(before, after)
    assert (code, len(verdicts), set(verdicts) - {"same", "unclear"}) == (0, 100, set())


@pytest.mark.parametrize(
    ("kernel", "options", "code"), [({}, "", 0), ({}, "--provider peer", 1), ({"status": "skipped"}, "", 1)]
)
def test_a_slower_peer_counts_only_if_asked_for_or_all_there_is(compared, kernel, options, code):
    before, after = ([row(**kernel), row(median, provider="peer")] for median in (100, 150))
    assert compared(before, after, options)[0] == code


def cases(count, **changes):
    return [row(length=length, noise=0, **changes) for length in range(count)]


@pytest.mark.parametrize(
    ("before", "after", "code", "partial_code", "headline"),
    [
        (cases(17), cases(1), 2, 0, "1 same; not compared: 16 only before"),
        (cases(1), cases(17), 2, 0, "1 same; not compared: 16 only after"),
        (cases(16), cases(17), 0, 0, "16 same; not compared: 1 only after"),
        (
            cases(2) + cases(2, provider="peer"),
            cases(2, provider="peer"),
            2,
            2,
            "not compared: 2 only before",
        ),
        (
            cases(1, status="skipped") + cases(1, provider="peer"),
            cases(1) + cases(1, provider="peer"),
            2,
            2,
            "not compared: 1 only after",
        ),
        (cases(1), [*cases(1), row(status="wrong")], 1, 1, "1 broken, 1 same"),
        ([*cases(1), row(status="wrong")], [*cases(1), row(status="wrong")], 1, 1, "1 broken, 1 same"),
        ([*cases(1), row(status="oom")], [*cases(1), row(status="oom")], 0, 0, "1 same"),
        (cases(1) + cases(5, provider="peer"), cases(1), 0, 0, "1 same"),
        (
            cases(1, status="skipped") + cases(1, provider="peer"),
            cases(1, status="skipped") + cases(1, provider="peer"),
            0,
            0,
            "kernel not run (uninstalled), so only its peers are compared; 1 same",
        ),
    ],
)
def test_what_was_not_compared_is_in_the_headline_and_the_exit_code(
    kcli, before, after, code, partial_code, headline
):
    store(before, "old")
    store(after, "new")
    result = kcli("compare old new --format markdown")
    assert (result.code, result.out.splitlines()[0]) == (code, f"### old → new: {headline}")
    result = kcli("compare old new --partial --format csv")
    assert (result.code, headline in result.err) == (partial_code, True)


def test_the_threshold_is_a_percentage(compared, kcli):
    assert compared([row()], [row(105)], "--threshold 10%") == (0, ["same"])
    assert kcli("compare old new --threshold 2").code == 1
    assert "write 0.05% or 5%" in kcli("compare old new --threshold 0.05").err


def test_the_newest_row_of_a_tag_wins(compared):
    assert compared([row()], [row(200), row(100)]) == (0, ["same"])


@pytest.mark.parametrize("column", ["device", "timing_method"])
def test_sources_are_never_mixed(compared, column):
    code, message = compared([row()], [row(**{column: "another"})])
    assert code == 2
    assert f"the {column.replace('_', ' ')} is" in message


def test_another_card_of_the_same_model_is_pointed_out(compared, kcli):
    compared(
        [row(length=n, extra={"card": "1"}) for n in (1, 2)],
        [row(length=n, extra={"card": str(n)}) for n in (1, 2)],
    )
    assert "1 case(s) ran on another card" in kcli("compare old new").out


def test_an_older_row_without_a_field_has_its_default(compared):
    newer = [
        row(median, fields={"window": window}, extra={"defaults": {"window": 0}})
        for median, window in ((100, 0), (500, 64))
    ]
    assert compared([row()], newer) == (0, ["same", "new"])


def test_a_side_is_a_tag_a_run_or_a_path(kcli, tmp_path):
    first, second = store([row()], "old"), store([row(120)])
    file = f"{os.environ['KCLI_RESULTS']}/{first}.parquet"
    (tmp_path / "other").mkdir()
    shutil.copy(file, tmp_path / "other")
    for before, after in (
        ("OLD", "latest"),
        (first, second[:-2]),
        (file, second),
        (tmp_path / "other", second),
    ):
        assert kcli(f"compare {before} {after}").code == 1
    result = kcli("compare odl latest")
    assert (result.code, "did you mean 'old'?" in result.err, second in result.err) == (2, True, True)
    assert kcli(f"compare {RELEASED} {RELEASED}").code == 0


def test_markdown_says_where_and_keeps_text_as_text(kcli):
    store([row(length=n, noise=0) for n in (1, 2)], "a|b")
    store([row(100 * n, length=n, noise=0) for n in (1, 2, 3)], "*c*")
    out = kcli("compare a|b *c* --format markdown").out
    assert out.startswith("### a\\|b → \\*c\\*: 1 slower, 1 same; not compared: 1 only after\n")
    assert "| length=2 | slower | 100.0 | 200.0 | +100.0% | +100.0%…+100.0% |" in out
    assert max(map(len, kcli("compare a|b *c*").out.splitlines())) <= 80
