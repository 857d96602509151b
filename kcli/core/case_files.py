"""A file with a case in each row: JSON Lines, a JSON list, or CSV."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kcli.api import option_name
from kcli.core import cases
from kcli.core.csv_table import read_table
from kcli.core.errors import InputError, match_name, plain_spelling

_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([,. \xa0\u202f'])\d{3}(\1\d{3})*")
# Any other column that is no field is refused, since it may be meant as one.
_REMARK = re.compile(r"(#.*|name|label|description|(note|comment|remark)s?)", re.IGNORECASE)
_BETWEEN_VALUES = re.compile(r"[\s,]*")


def read_cases(
    path: Path, case_type: type[Any], typed: Mapping[str, Any], preset: Mapping[str, Any]
) -> list[Any]:
    """The distinct ones. `typed` wins over a row, a row over `preset`, and that over the defaults."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))  # UTF-8, or the UTF-16 that Windows writes
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{str(path)!r} is not UTF-8 text: save it as CSV UTF-8") from error
    text = re.sub(r"\r\n?", "\n", text)
    fields = {field.name: field for field in cases.case_fields(case_type)}

    def parse(row: Mapping[str, Any], separator: str = "") -> Any:
        given = {}
        try:
            for column, value in row.items():
                is_remark = _bare(column) not in fields and _REMARK.fullmatch(_bare(column))
                if is_remark or (isinstance(value, str) and not value.strip()):
                    continue
                field = fields[match_name("field", _bare(column), fields)]
                if field.name in given:
                    raise ValueError(f"it has {field.name} twice")
                given[field.name] = _value(field, value, separator)
            return cases.make_case(case_type, {**preset, **given, **typed})
        except InputError as error:
            raise ValueError(str(error)) from error

    try:
        if text.lstrip().startswith(("{", "[")):
            found = list(_json_rows(text, parse))
        else:
            found = list(read_table(text, _header(text, fields), None, parse))
    except InputError as error:
        raise InputError(f"{str(path)!r}: {error}") from error
    if not found:
        raise InputError(f"{str(path)!r} holds no cases")
    return list(dict.fromkeys(found))


def _bare(column: str) -> str:
    """A heading may be an option, or have spaces."""
    return re.sub(r"\s+", "_", column.strip().removeprefix("--"))


def _header(text: str, fields: Mapping[str, object]) -> re.Match[str]:
    """The line that names the most fields, since a title may stand above it."""
    names = set(map(plain_spelling, fields))

    def named(line: re.Match[str]) -> int:
        return sum(plain_spelling(_bare(cell.strip('" '))) in names for cell in re.split(r"[,;\t|]", line[0]))

    header = max(re.finditer(r"(?m)^.+$", text), key=named, default=None)
    if not header or not named(header):
        raise InputError(f"no line names the columns, which are among {', '.join(fields)}")
    return header


def _json_rows(text: str, parse: Any) -> Iterator[Any]:
    """One after another, or in one list."""
    is_list = text.lstrip().startswith("[")
    at, end = (text.index("[") + 1, len(text.rstrip().removesuffix("]"))) if is_list else (0, len(text))
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    while (at := _BETWEEN_VALUES.match(text, at).end()) < end:  # type: ignore[union-attr]
        start = at
        try:
            row, at = decoder.raw_decode(text, at)
            if not isinstance(row, dict):
                raise ValueError('a case must be an object, such as {"batch": 4}')
            yield parse(row)
        except ValueError as error:
            cause = f"it is not JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"line {text.count(chr(10), 0, start) + 1}: {cause}") from error
    if is_list and not text.rstrip().endswith("]"):
        raise InputError("its list has no end")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError("it has a field twice")
    return row


def _value(field: cases.CaseField, value: Any, separator: str) -> Any:
    """`separator` is the CSV's, and empty for JSON."""
    if isinstance(value, list) and value:
        value = "x".join(str(item).removesuffix(".0") for item in value)
    if isinstance(value, str) and field.accepts(str):
        return value if not separator else field.parse(value)
    text = value.strip() if isinstance(value, str) else json.dumps(value).replace("null", "none")
    if (
        separator
        and _GROUPED_NUMBER.fullmatch(text)
        and not (field.accepts(float) and _is_decimal(text, separator))
    ):
        raise ValueError(
            f"{option_name(field.name)} is {text!r}, which is ambiguous: write a number without a thousands "
            "separator, and several joined by x"
        )
    if field.accepts(float):
        return field.parse(text.replace(",", ".") if separator not in ("", ",") else text)
    text = re.sub(
        r"^(-?\d+)[.,]0$" if not field.accepts(tuple) else r"^(\d+)\.0$", r"\1", text
    )  # as pandas writes
    is_several = field.accepts(tuple) and re.fullmatch(r"\d+([,; ]+\d+)+", text)
    return field.parse(f"[{text}]" if is_several else text)


def _is_decimal(text: str, separator: str) -> bool:
    """Beside semicolons, a comma is the decimal mark, and so a point may be either."""
    return text.count("," if separator == ";" else ".") == 1
