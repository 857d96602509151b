"""A tuning's final race as a table."""

from typing import Any

from kcli.core.statuses import FAULTS
from kcli.report.cells import change, interval, number, tally
from kcli.report.table import Section
from kcli.tune.run import LEAST_GAIN, Tuning

_MOST_FAULTS = 5


def tuning_section(title: str, subtitle: str, tuning: Tuning) -> Section:
    section = Section(title, ("finalist", "changes", "median\nµs", "change", "interval"), [], 2, subtitle)
    for role, config, (status, reason, median_us, ratio) in tuning.finalists:
        figures = (
            (change(ratio.value), interval(ratio.low, ratio.high))
            if ratio and role != "heuristic"
            else ("-", "-")
        )
        section.rows.append(
            (
                role,
                "-" if role == "heuristic" else config,
                number(median_us) if median_us else status,
                *figures,
            )
        )
        if reason:
            section.notes.append(f"{role}: {reason}")
    ending = "The time ran out; --time gives more." if tuning.ran_out else "Further tries gained nothing."
    section.notes.append(f"Tried {len(tuning.tried):,}: {tally(o.status for _, o in tuning.tried)}. {ending}")
    faults = sorted(
        (pair for pair in tuning.tried if pair[1].status in FAULTS),
        key=lambda pair: pair[1].status != "wrong",
    )
    section.notes += [f"{o.status} with {config}: {o.reason}" for config, o in faults[:_MOST_FAULTS]]
    if len(faults) > _MOST_FAULTS:
        section.notes.append(f"And {len(faults) - _MOST_FAULTS:,} more; --format csv gives every reason.")
    if tuning.winner:
        section.notes.append(f"The winner, `{tuning.winner.role}`, is stored in")
        section.commands = list(map(str, tuning.paths))
    elif tuning.finalists[0].outcome.status == "ok":
        section.notes.append(f"The heuristic wins: none is surely {LEAST_GAIN:.0%} faster.")
        if any(finalist.role == "stored" for finalist in tuning.finalists):
            section.notes.append("The winner that was stored for such calls is removed.")
    return section


def tuning_records(tuning: Tuning) -> list[dict[str, Any]]:
    """The finalists, and then all that were tried. Only the finalists' times are from one race."""
    entries = [*tuning.finalists, *(("tried", *pair) for pair in tuning.tried)]
    return [
        {"role": role, "config": config, "status": o.status, "reason": o.reason, "median_us": o.median_us}
        | dict(
            zip(
                ("ratio", "ratio_low", "ratio_high"), (role != "tried" and o.ratio) or [None] * 3, strict=True
            )
        )
        | {"is_stored": bool(tuning.winner and role == tuning.winner.role)}
        for role, config, o in entries
    ]
