"""How values are typed and shown. It needs no torch, so that the commands that only read start fast."""

import json
import math
import re
import zlib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
"""A spreadsheet runs a cell that starts so."""
_MOST_SHOWN = 8
_SUFFIXES = {"": 1, "k": 1024, "m": 1024**2}
_TORCH_DTYPES = {
    "half": "fp16",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float": "fp32",
    "float32": "fp32",
    "double": "fp64",
    "float64": "fp64",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}


def parse_int(text: str) -> int:
    suffix = text[-1:].lower() if text[-1:].isalpha() else ""
    if suffix not in _SUFFIXES:
        raise ValueError(text)
    return int(text[: len(text) - len(suffix)]) * _SUFFIXES[suffix]


def parse_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def parse_bool(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError(text)
    return BOOLEANS[text.lower()]


def parse_timestamp(text: str) -> datetime:
    """In UTC, which a time without a zone is taken to be."""
    time = datetime.fromisoformat(text.strip())
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def short_dtype(text: str) -> str:
    """kcli's name for one of torch's dtypes; any other text as it is."""
    return _TORCH_DTYPES.get(text.lower().removeprefix("torch."), text)


def split_list(text: str) -> list[str]:
    """At commas, but for those within a list of numbers in brackets."""
    return [piece.strip() for piece in re.split(r",(?![\d\s,]*\])", text.strip(", "))]


def format_value(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "x".join(map(format_value, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def describe(params: Mapping[str, Any], brief: bool = False) -> str:
    shown = brief_value if brief else format_value
    return " ".join(f"{name}={shown(value)}" for name, value in params.items() if value is not None)


def brief_value(value: Any) -> str:
    """A long tuple, such as a batch's lengths, by its beginning and a checksum that tells it from others."""
    if not isinstance(value, tuple | list) or len(value) <= _MOST_SHOWN:
        return format_value(value)
    return f"{format_value(value[:3])}x…#{zlib.crc32(format_value(value).encode()) % 0x10000:04x}"


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def escape_cell(text: str) -> str:
    """With one more apostrophe before what a spreadsheet would run, so that `unescape_cell` is exact."""
    return "'" + text if text.lstrip("'").startswith(_FORMULA_STARTS) else text


def unescape_cell(text: str) -> str:
    return text.removeprefix("'") if text.lstrip("'").startswith(_FORMULA_STARTS) else text


def sort_key(value: Any) -> tuple[float, str]:
    """Numbers by size, and then all else by its text."""
    return (value, "") if isinstance(value, int | float) else (math.inf, format_value(value))


def spells(text: str, value: Any) -> bool:
    """Whether `text` is a way to type this stored value, whose field's type is not known."""
    text = text.strip().lower()
    try:
        if isinstance(value, bool):
            return parse_bool(text) == value
        if isinstance(value, int | float):
            return bool(value == (parse_int(text) if text.endswith(("k", "m")) else float(text)))
    except ValueError:
        return False
    return short_dtype(text.replace("×", "x")) == short_dtype(format_value(value).lower().replace("×", "x"))


def some_of(names: list[str], most: int = 12) -> str:
    """A list for a one-line message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "none") + more


def strict_json(text: str, indent: int | None = None) -> str:
    """With null for NaN and ±Infinity, which Python writes though JSON has no such values."""
    if "NaN" not in text and "Infinity" not in text:
        return text
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent)
