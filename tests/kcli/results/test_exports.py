"""Our own CSV and JSON, imported again."""

import csv
import io
import os
import shutil

import pytest

from kcli.results import read_results
from tests.kcli.results.test_store import RELEASED
from tests.kcli.stored import row, store

TEXTS = ["=1+1", "'=1+1", "'quoted", " spaced ", "007", 'a,"b";\r\nc', "résumé", "null"]


@pytest.fixture
def exported(kcli, tmp_path):
    for text in TEXTS:
        store([row(seed=3, flags=["noisy"], fields={"name": text}), row(status="wrong", reason=text)], text)
    shutil.copy(RELEASED, os.environ["KCLI_RESULTS"])

    def export(suffix):
        assert kcli(f"results export {tmp_path}/rows.{suffix}").code == 0
        return tmp_path / f"rows.{suffix}"

    return export


def edit_csv(path, change, separator=",", encoding="utf-8"):
    lines = list(csv.reader(io.StringIO(path.read_bytes().decode(), newline="")))
    change(lines)
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(lines)


def with_decimal_commas(lines):
    for line in lines[1:]:
        line[lines[0].index("median_us")] = line[lines[0].index("median_us")].replace(".", ",")
        line[lines[0].index("row_id")] += " "


@pytest.mark.parametrize("form", ["csv", "json", "spreadsheet"])
def test_an_export_imports_whole_and_once(kcli, exported, tmp_path, form):
    path = exported("json" if form == "json" else "csv")
    if form == "spreadsheet":
        edit_csv(path, with_decimal_commas, ";", "utf-8-sig")
    line = f"results import {path} --results {tmp_path}/other"
    assert kcli(line).code == 0
    assert read_results(tmp_path / "other").equals(read_results(tmp_path / "results"))
    assert "Imported 0 row(s)" in kcli(line).err


@pytest.mark.parametrize(
    ("column", "text", "message"),
    [
        ("timestamp", "9/3/2024", "line 2: timestamp is '9/3/2024'"),
        ("seed", "1E+20", "line 2: seed is"),
        ("samples_us", "7", "line 2: samples_us is"),
        ("row_id", "", "line 2: row_id is empty"),
        ("schema_version", "2", "newer kcli"),
    ],
)
def test_a_bad_line_refuses_the_file(kcli, exported, tmp_path, column, text, message):
    edit_csv(path := exported("csv"), lambda lines: lines[1].__setitem__(lines[0].index(column), text))
    result = kcli(f"results import {path} --results {tmp_path}/other")
    assert (result.code, message in result.err, (tmp_path / "other").exists()) == (2, True, False)


def test_a_line_with_broken_json_is_skipped(kcli, exported, tmp_path, caplog):
    edit_csv(path := exported("csv"), lambda lines: lines[1].__setitem__(lines[0].index("extra"), "{"))
    assert kcli(f"results import {path} --results {tmp_path}/other").code == 0
    assert len(read_results(tmp_path / "other")) == len(read_results(tmp_path / "results")) - 1
    assert "rows.csv" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"), [("[{", "not valid JSON"), ("{}", "a list"), ("[3]", "row 1: it has no")]
)
def test_other_json_is_refused(kcli, tmp_path, text, message):
    (tmp_path / "other.json").write_text(text)
    assert message in kcli(f"results import {tmp_path}/other.json").err
