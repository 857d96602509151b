"""Candidates, which are changes to the heuristic's configs, and the moves from one to the next."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from kcli.api import Space
from kcli.core.configs import Site, check_fields, override
from kcli.core.errors import InputError, match_name, plain_spelling
from kcli.core.spelling import format_value, parse_int, spells, split_list


class Knob(NamedTuple):
    site: Site
    field: str


Candidate = frozenset[tuple[Knob, Any]]
HEURISTIC: Candidate = frozenset()


def changed(candidate: Candidate, changes: Mapping[Knob, Any]) -> Candidate:
    return frozenset((dict(candidate) | dict(changes)).items())


@contextmanager
def applied(candidate: Candidate) -> Iterator[None]:
    with ExitStack() as stack:
        for knob, value in sorted(candidate, key=repr):
            stack.enter_context(override(*knob.site, **{knob.field: value}))
        yield


def check_space(space: Space) -> None:
    for config_type, fields in space.items():
        if not hasattr(config_type, "_fields"):
            raise InputError(f"the plugin's space has the key {config_type!r}, which is no named tuple")
        for field, value in ((field, value) for field, values in fields.items() for value in values):
            try:
                if not isinstance(value, int | str | None):
                    raise ValueError(f"{field} is {value!r}, but must be an integer, text or None")
                check_fields(config_type, {field: value})
            except ValueError as error:
                raise InputError(f"in the plugin's space, {error}") from error


def parse_start(typed: Sequence[str], space: Space) -> dict[tuple[type, str], Any]:
    """From `field=value` or `Config.field=value`. The first form sets that field in every config."""
    fields = [(kind, field) for kind in space for field in kind._fields]  # type: ignore[attr-defined]
    names = [f"{kind.__name__}.{field}" for kind, field in fields]
    found = {}
    for piece in (piece for text in typed for piece in split_list(text)):
        name, equals, text = map(str.strip, piece.partition("="))
        if not equals:
            raise InputError(f"--start has {piece!r}, but takes FIELD=VALUE, as in {fields[0][1]}=4")
        chosen = [key for key in fields if plain_spelling(key[1]) == plain_spelling(name)]
        for kind, field in chosen or [fields[names.index(match_name("field", name, names))]]:
            try:
                listed = [value for value in space[kind].get(field, ()) if spells(text, value)]
                found[kind, field] = listed[0] if listed else None if spells(text, None) else parse_int(text)
                check_fields(kind, {field: found[kind, field]})
            except ValueError as error:
                raise InputError(f"--start has {piece!r}: {error}") from error
    return found


class Moves:
    def __init__(self, space: Space, sites: Mapping[Site, Any]) -> None:
        """`sites` holds the heuristic's configs."""
        self._sites = sites
        self._values = {
            Knob(site, field): list(values)
            for site in sites
            for field, values in space.get(site.config_type, {}).items()
        }

    def __bool__(self) -> bool:
        return bool(self._values)

    def single(self, candidate: Candidate) -> list[Candidate]:
        """Every other value of one field. The heuristic's own is among them: it may follow another field."""
        return [
            changed(candidate, {knob: value}) for knob, values in self._values.items() for value in values
        ]

    def double(self, candidate: Candidate) -> list[Candidate]:
        """A step in two fields of one config, such as a larger tile with fewer stages."""
        return [
            changed(candidate, {first: a, second: b})
            for first, second in itertools.combinations(self._values, 2)
            if first.site == second.site
            for a, b in itertools.product(self._steps(candidate, first), self._steps(candidate, second))
        ]

    def jump(self, candidate: Candidate, chance: random.Random) -> Candidate:
        """With random values in all fields of one config."""
        site = chance.choice(list(self._values)).site
        knobs = (knob for knob in self._values if knob.site == site)
        return changed(candidate, {knob: chance.choice(self._values[knob]) for knob in knobs})

    def _steps(self, candidate: Candidate, knob: Knob) -> list[Any]:
        values, value = (
            self._values[knob],
            dict(candidate).get(knob, getattr(self._sites[knob.site], knob.field)),
        )
        if value not in values:
            return values
        at = values.index(value)
        return values[max(at - 1, 0) : at] + values[at + 1 : at + 2]

    def label(self, candidate: Candidate) -> str:
        """A config that the call chooses several times gets a number."""
        words = []
        for site, heuristic in self._sites.items():
            alike = [other for other in self._sites if other.config_type is site.config_type]
            name = site.config_type.__name__ + (f"[{alike.index(site) + 1}]" if len(alike) > 1 else "")
            if fields := fields_at(candidate, site):
                words += [name, *(f"{f}={format_value(fields[f])}" for f in heuristic._fields if f in fields)]
        return " ".join(words) or "the heuristic"


def fields_at(candidate: Candidate, site: Site) -> dict[str, Any]:
    return {knob.field: value for knob, value in sorted(candidate, key=repr) if knob.site == site}
