"""A case's fields as options: reading what was typed, and writing it back."""

import dataclasses
import re
import shlex
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from kcli.api import DTYPES, option_name
from kcli.core.errors import InputError, match_name
from kcli.core.spelling import (
    describe,
    format_value,
    parse_bool,
    parse_float,
    parse_int,
    short_dtype,
    split_list,
)


@dataclasses.dataclass(frozen=True)
class Syntax:
    """How values of one type are typed. `parse` raises ValueError for anything else."""

    parse: Callable[[str], Any]
    metavar: str
    expected: str


@dataclasses.dataclass(frozen=True)
class CaseField:
    name: str
    type: Any
    default: Any
    help: str
    syntax: Syntax

    def parse(self, text: str) -> Any:
        try:
            return self.syntax.parse(text.strip())
        except InputError as error:
            raise InputError(f"{option_name(self.name)}: {error}") from None
        except ValueError:
            expected = ("one value: " if "," in text else "") + self.syntax.expected
            raise InputError(f"{option_name(self.name)} is {text!r}, but must be {expected}") from None

    def accepts(self, kind: type) -> bool:
        is_union = typing.get_origin(self.type) in (typing.Union, types.UnionType)
        hints = typing.get_args(self.type) if is_union else [self.type]
        return any((typing.get_origin(hint) or hint) is kind for hint in hints)

    def parse_list(self, text: str) -> list[Any]:
        return list(dict.fromkeys(map(self.parse, split_list(text))))


def case_fields(case_type: type[Any]) -> list[CaseField]:
    hints = typing.get_type_hints(case_type, include_extras=True)
    fields = []
    for field in dataclasses.fields(case_type):
        if field.default is dataclasses.MISSING:
            raise TypeError(f"the case's field {field.name} has no default")
        hint = hints[field.name]
        hint, help_text, *_ = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint, "")
        fields.append(CaseField(field.name, hint, field.default, str(help_text), _syntax(hint)))
    return fields


def make_case(case_type: type[Any], settings: Mapping[str, Any]) -> Any:
    try:
        return case_type(**settings)
    except ValueError as error:
        raise InputError(str(error)) from error


def with_settings(cases: Sequence[Any], settings: Mapping[str, Any]) -> list[Any]:
    """The distinct, valid cases that these become; if none, the default case with the settings."""
    changed = []
    for case in cases:
        with suppress(ValueError):
            if (variant := dataclasses.replace(case, **settings)) not in changed:
                changed.append(variant)
    return changed or [make_case(type(cases[0]), settings)]


def case_dtype(case: Any) -> str | None:
    """The value of the case's first dtype field."""
    name = _dtype_field(case)
    return name and getattr(case, name)


def in_one_dtype(cases: Sequence[Any]) -> list[Any]:
    """Of those that differ only in that field, the first."""
    kept: dict[str, Any] = {}
    for case in cases:
        kept.setdefault(repr(dataclasses.asdict(case) | {_dtype_field(case): None}), case)
    return list(kept.values())


def _dtype_field(case: Any) -> str | None:
    return next((field.name for field in case_fields(type(case)) if _names_dtypes(field.type)), None)


def summarise(case: Any) -> str:
    """The fields in which the case differs from the default one."""
    defaults = dataclasses.asdict(type(case)())
    return (
        describe({k: v for k, v in dataclasses.asdict(case).items() if v != defaults[k]}, brief=True)
        or "defaults"
    )


def as_options(case: Any) -> str:
    """Options that set every field, quoted for a shell."""
    return shlex.join(f"{option_name(k)}={format_value(v)}" for k, v in dataclasses.asdict(case).items())


def _syntax(hint: Any) -> Syntax:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint in _SCALARS:
        return _SCALARS[hint]
    if origin is Literal:
        return _choice_syntax(arguments, _names_dtypes(hint))
    if origin is tuple:
        return _tuple_syntax(arguments)
    if origin in (typing.Union, types.UnionType):
        return _union_syntax(arguments)
    raise TypeError(f"a case's field cannot have the type {hint}")


def _names_dtypes(hint: Any) -> bool:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return any(map(_names_dtypes, typing.get_args(hint)))
    return typing.get_origin(hint) is Literal and all(choice in DTYPES for choice in typing.get_args(hint))


def _choice_syntax(choices: Sequence[Any], are_dtypes: bool) -> Syntax:
    by_name = {str(choice): choice for choice in choices}

    def parse(text: str) -> Any:
        return by_name[match_name("value", short_dtype(text) if are_dtypes else text, by_name)]

    return Syntax(parse, "|".join(by_name), " or ".join(by_name))


def _tuple_syntax(hints: Sequence[Any]) -> Syntax:
    item, any_length = _syntax(hints[0]), hints[-1] is Ellipsis
    metavar = f"{item.metavar}x..." if any_length else "x".join([item.metavar] * len(hints))

    def parse(text: str) -> tuple[Any, ...]:
        listed = re.fullmatch(r"[\[(](.*)[])]", text)  # as Python and JSON write them
        pieces = re.split(r"[,;\s]+", listed[1].strip(", ")) if listed else re.split(r"\s*[xX×]\s*", text)
        piece_hints = [hints[0]] * len(pieces) if any_length else hints
        return tuple(_syntax(hint).parse(piece) for hint, piece in zip(piece_hints, pieces, strict=True))

    return Syntax(parse, metavar, f"numbers joined by x ({metavar})")


def _union_syntax(hints: Sequence[Any]) -> Syntax:
    alternatives = [_syntax(hint) for hint in hints if hint is not types.NoneType]

    def parse(text: str) -> Any:
        if types.NoneType in hints and text.lower() == "none":
            return None
        for syntax in alternatives[:-1]:
            with suppress(ValueError, InputError):
                return syntax.parse(text)
        return alternatives[-1].parse(text)

    return Syntax(
        parse, "|".join(s.metavar for s in alternatives), " or ".join(s.expected for s in alternatives)
    )


_SCALARS: dict[Any, Syntax] = {
    int: Syntax(parse_int, "N", "a whole number, such as 4096 or 4k"),
    float: Syntax(parse_float, "X", "a finite number"),
    bool: Syntax(parse_bool, "BOOL", "true or false"),
    str: Syntax(str, "TEXT", "text"),
}
