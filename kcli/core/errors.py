"""Errors that end a command in one line."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad usage or input: exit code 2."""


def one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def root_cause(error: BaseException) -> BaseException:
    return root_cause(error.__cause__) if error.__cause__ else error


def match_name(kind: str, text: str, names: Iterable[str]) -> str:
    """The name that `text` spells in any letter case, or an error with the nearest one."""
    names = list(names)
    if text in names:
        return text
    by_spelling = {plain_spelling(name): name for name in names}
    if plain_spelling(text) in by_spelling:
        return by_spelling[plain_spelling(text)]
    nearest = difflib.get_close_matches(plain_spelling(text), by_spelling, n=1)
    hint = f"did you mean {by_spelling[nearest[0]]!r}? " if nearest else ""
    raise InputError(f"unknown {kind} {text!r}: {hint}(choices: {', '.join(names) or 'none'})")


def plain_spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-")
