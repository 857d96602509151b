"""The text in tables' cells and notes."""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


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
