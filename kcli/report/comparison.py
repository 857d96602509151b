"""A comparison as tables: a summary, and then each kernel's cases."""

import json
from typing import Any

import polars as pl

from kcli.core.spelling import describe, some_of
from kcli.report.cells import change, grouped, heading, interval, method_words, number, tally, words
from kcli.report.table import Section
from kcli.report.timings import split_fields, with_model
from kcli.results.compare import COMPARED, NOT_COMPARED, REGRESSIONS, VERDICTS, Comparison

_MOST_LINES = 400  # about what a pull request's comment holds
_SUMMARY = ("kernel", "provider", "regressions", "faster", "same", "unclear", "not\ncompared", "mean\nchange")
_GAPS = {"absent": "only before", "throttled": "slower but throttled", "new": "only after"}


def comparison_sections(title: str, found: Comparison, percent: float) -> list[Section]:
    gravity = pl.col("verdict").cast(pl.Enum(VERDICTS))
    judged = (
        found.pairs.filter("judged").with_row_index("order").sort(gravity, "ratio", descending=[False, True])
    )
    notes = [
        f"Same: within {percent:g}% throughout the interval. Slower or faster: beyond it, and by more than "
        "two runs can drift."
    ]
    if len(peers := found.pairs.filter(~pl.col("judged")).sort(gravity)):
        drift = peers.select(pl.col("ratio").median()).item()
        notes.append(
            words(
                f"The peers are not judged: {tally(peers['verdict'])}.",
                drift and f"Their median change, {drift - 1:+.1%}, shows how far the machine drifted.",
            )
        )
    if moved := len(judged.filter(~pl.col("same_card"))):
        notes.append(
            f"{moved:,} case(s) ran on another card of the same model, which can differ by a few percent."
        )
    if len(judged) > _MOST_LINES:
        notes.append(f"Only the {_MOST_LINES} worst are listed; --format csv has all.")

    listed = judged.head(_MOST_LINES).sort("order").to_dicts()
    groups = grouped(
        listed, lambda pair: (pair["kernel"], pair["stage"], pair["device"], pair["timing_method"])
    )
    summary = Section(f"{title}: {headline(found)}", _SUMMARY, _summary(judged), 2, notes=notes)
    return [summary, *(_kernel_section(group, found.defaults) for group in groups)]


def headline(found: Comparison) -> str:
    gaps = [f"{count:,} {text}" for verdict, text in _GAPS.items() if (count := found.count(verdict))]
    parts = [
        f"kernel not run ({some_of(found.not_run)}), so only its peers are compared" if found.not_run else "",
        ", ".join(f"{count:,} {verdict}" for verdict in COMPARED if (count := found.count(verdict))),
        f"not compared: {', '.join(gaps)}" if gaps else "",
    ]
    return "; ".join(filter(None, parts))


def _summary(judged: pl.DataFrame) -> list[Any]:
    kinds = (REGRESSIONS, ("faster", "fixed"), ("same",), ("unclear",), NOT_COMPARED)
    counts = [pl.col("verdict").is_in(kind).sum().alias(kind[0]) for kind in kinds]
    totals = judged.group_by("kernel", "provider").agg(*counts, pl.col("ratio").log().mean().exp())
    return [
        (kernel, provider, *(f"{count:,}" for count in tallies), change(ratio))
        for kernel, provider, *tallies, ratio in totals.sort("kernel", "provider").rows()
    ]


def _kernel_section(pairs: list[dict[str, Any]], all_defaults: dict[str, dict[str, Any]]) -> Section:
    first = pairs[0]
    defaults = all_defaults.get(first["kernel"], {})
    cases = [
        {
            **with_model(json.loads(pair["case"]), pair["model"]),
            "mode": pair["mode"],
            "provider": pair["provider"],
        }
        for pair in pairs
    ]
    shared, differing = split_fields(cases)
    # A field is named only where it is not at its commonest value, unless few differ.
    usual = {name: max(grouped((c.get(name) for c in cases), str), key=len) for name in differing}
    common = {
        n: values[0] for n, values in usual.items() if len(differing) > 2 and 2 * len(values) > len(cases)
    }
    section = Section(
        words(first["kernel"], first["stage"], f"on {first['device']}", method_words(first["timing_method"])),
        ("case", "verdict", "before\nµs", "after\nµs", "change", "interval"),
        [],
        2,
        words(
            heading(shared, defaults),
            describe(common) and f"and, unless named, {describe(common, brief=True)}",
        ),
    )
    for pair, case in zip(pairs, cases, strict=True):
        label = (
            describe(
                {n: case.get(n) for n in differing if n not in common or case.get(n) != common[n]}, brief=True
            )
            or "-"
        )
        times = [
            number(pair[f"{side}_us"]) if pair[f"{side}_status"] == "ok" else pair[f"{side}_status"] or "-"
            for side in ("before", "after")
        ]
        section.rows.append(
            (
                label,
                pair["verdict"],
                *times,
                change(pair["ratio"]),
                interval(pair["ratio_low"], pair["ratio_high"]),
            )
        )
        if pair["verdict"] == "broken":
            section.notes.append(f"{label}: {pair['reason']}")
    return section
