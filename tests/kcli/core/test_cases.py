import shlex
from dataclasses import dataclass
from typing import Literal

import pytest

from kcli.api import DType
from kcli.core import cases
from kcli.core.errors import InputError


@dataclass(frozen=True)
class Case:
    length: int = 1
    dtype: DType = "fp32"
    cache: Literal["fp16", "e4m3"] = "fp16"
    grid: tuple[int, int, int] = (1, 2, 3)
    size: int | tuple[int, int] | None = None
    ratio: float = 0.5
    flag: bool = False
    reuse: Literal["q_from_k", "none"] = "none"
    path: str = "it's $here"


def parse(name, text):
    return next(field for field in cases.case_fields(Case) if field.name == name).parse(text)


@pytest.mark.parametrize(
    ("field", "spellings", "value"),
    [
        ("length", ["4096", "4k", "4K", " 4096 ", "4_096", "+4096"], 4096),
        ("length", ["2m"], 2**21),
        ("dtype", ["fp16", "FP16", "float16", "half", "Half", "torch.float16", "TORCH.HALF"], "fp16"),
        ("dtype", ["bf16", "bfloat16", "torch.bfloat16"], "bf16"),
        ("dtype", ["float", "float32"], "fp32"),
        ("cache", ["E4M3", "torch.float8_e4m3fn"], "e4m3"),
        ("grid", ["21x54x64", "21X54X64", "21 × 54 × 64"], (21, 54, 64)),
        ("size", ["3"], 3),
        ("size", ["3x5"], (3, 5)),
        ("size", ["none", "None"], None),
        ("ratio", ["0.1", ".1", "1e-1"], 0.1),
        ("flag", ["true", "Yes", "1", "ON"], True),
        ("reuse", ["q_from_k", "Q-from-K"], "q_from_k"),
    ],
)
def test_spellings_of_one_value(field, spellings, value):
    assert [parse(field, text) for text in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("field", "text", "message"),
    [
        ("length", "4,096", "--length is '4,096', but must be one value"),
        ("length", "1.5", "whole number"),
        ("length", "4g", "whole number"),
        ("length", "", "whole number"),
        ("dtype", "fp61", "did you mean 'fp16'"),
        ("dtype", "float64", "choices: fp16, bf16, fp32"),
        ("grid", "21,54,64", "joined by x"),
        ("grid", "21x54", "NxNxN"),
        ("ratio", "nan", "finite"),
        ("ratio", "0,5", "one value"),
        ("flag", "maybe", "true or false"),
    ],
)
def test_bad_values_name_the_cause(field, text, message):
    with pytest.raises(InputError, match=message):
        parse(field, text)


@pytest.mark.parametrize(
    "case", [Case(), Case(-7, "bf16", "e4m3", (9, 8, 7), (3, 5), 1e-7, True, "q_from_k", "a=b")]
)
def test_a_case_survives_being_written_as_options(case):
    typed = dict(option.removeprefix("--").split("=", 1) for option in shlex.split(cases.as_options(case)))
    assert Case(**{name: parse(name, text) for name, text in typed.items()}) == case


def test_settings_apply_to_every_case_once():
    suite = [Case(1), Case(2), Case(2, "fp16")]
    assert cases.with_settings(suite, {"dtype": "bf16"}) == [Case(1, "bf16"), Case(2, "bf16")]
