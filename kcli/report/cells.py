"""The text in tables' cells and notes."""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from kcli.core.spelling import describe

T = TypeVar("T")

TUNED = "`kcli tune` had stored winners for this kernel"


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def words(*pieces: str | None) -> str:
    return " ".join(filter(None, pieces))


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 999.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def mebibytes(size: int | None) -> str:
    return number(None if size is None else size / 2**20)


def tally(statuses: Iterable[str]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in collections.Counter(statuses).items())


def figures_text(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items())


def change(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio - 1:+.1%}"


def interval(low: float | None, high: float | None) -> str:
    return f"{change(low)}…{change(high)}" if low else "-"


def heading(params: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    """A case's sizes and dtype, and whatever else is not at its default."""

    def is_shown(name: str, value: Any) -> bool:
        is_size = name == "dtype" or (type(value) in (int, tuple, list) and bool(value))
        return is_size or name not in defaults or value != defaults[name]

    shown = {name: value for name, value in params.items() if is_shown(name, value)}
    # An absent option goes unsaid, unless the default has it.
    return describe(
        {k: "none" if v is None and defaults.get(k) is not None else v for k, v in shown.items()}, brief=True
    )


def method_words(timing_method: str) -> str | None:
    """For a title."""
    return "in a CUDA graph" if "/graph/" in timing_method else None
