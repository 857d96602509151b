import concurrent.futures
import dataclasses
import json
import math
import os
import shutil
from pathlib import Path
from unittest import mock

import polars as pl
import pytest

from kcli.core.errors import InputError
from kcli.core.files import write_file
from kcli.results import read_results
from kcli.results.schema import JSON_COLUMNS, SCHEMA, Row, to_frame
from kcli.results.store import RunWriter

RELEASED = Path(__file__).with_name("schema_1.parquet")


def row(**changes):
    required = [
        f.name for f in dataclasses.fields(Row) if f.default is f.default_factory is dataclasses.MISSING
    ]
    return Row(**dict.fromkeys(required) | {"kernel": "toy", "params": {"grid": (1, 2)}} | changes)


def test_a_released_file_opens_whole_beside_new_ones(tmp_path):
    released = pl.read_parquet(shutil.copy(RELEASED, tmp_path))
    assert released.schema == SCHEMA
    assert read_results(tmp_path).equals(released)
    RunWriter(tmp_path).add([row()])
    assert len(pl.read_parquet(f"{tmp_path}/**/*.parquet")) == len(released) + 1


def test_rows_and_columns_have_the_same_fields():
    assert [field.name for field in dataclasses.fields(Row)] == SCHEMA.names()


def test_rows_are_readable_at_once_and_end_in_one_file(tmp_path):
    writer = RunWriter(tmp_path)
    for count in range(1, 4):
        writer.add([row(samples_us=[1.0, float(count)])])
        assert len(read_results(tmp_path)) == count
    before = read_results(tmp_path)
    assert [writer.finish()] == list(tmp_path.iterdir())
    assert read_results(tmp_path).equals(before)
    assert json.loads(before["params"][0]) == {"grid": [1, 2]}


def test_a_kill_while_finishing_repeats_no_row(tmp_path, monkeypatch):
    writer = RunWriter(tmp_path)
    writer.add([row(), row()])
    monkeypatch.setattr(Path, "unlink", lambda self, missing_ok: None)
    writer.finish()
    assert (len(list(tmp_path.iterdir())), len(read_results(tmp_path))) == (2, 2)


def test_a_failed_write_leaves_no_file_and_loses_no_earlier_row(tmp_path, monkeypatch):
    def disk_full(self, file):
        file.write(b"PAR1")
        raise OSError(28, "No space left on device")

    writer = RunWriter(tmp_path)
    writer.add([row()])
    monkeypatch.setattr(pl.DataFrame, "write_parquet", disk_full)
    for step in (lambda: writer.add([row()]), writer.finish):
        with pytest.raises(InputError, match="No space left"):
            step()
    assert len(pl.read_parquet(f"{tmp_path}/**/*.parquet")) == len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_no_write_leaves_a_temporary_file(tmp_path, monkeypatch, error):
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=error))
    for write in (
        lambda: RunWriter(tmp_path).add([row()]),
        lambda: write_file(tmp_path / "page.md", b"text"),
    ):
        with pytest.raises((KeyboardInterrupt, InputError)):
            write()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("column", JSON_COLUMNS)
@pytest.mark.parametrize("text", ['{"a": 1', "", "[1]", '{"a": 1} and more'])
def test_a_row_with_broken_json_is_named_with_its_file_and_skipped(tmp_path, caplog, column, text):
    rows = to_frame([row(row_id="sound", extra={"figure": math.nan}), row(row_id="spoilt")])
    rows[1, column] = text
    rows.write_parquet(tmp_path / "edited.parquet")
    assert read_results(tmp_path)["row_id"].to_list() == ["sound"]
    assert all(word in caplog.text for word in ("edited.parquet", column, "spoilt"))


def test_writers_share_a_folder(tmp_path):
    def run(tag):
        writer = RunWriter(tmp_path)
        for _ in range(5):
            writer.add([row(tag=tag)])
        writer.finish()
        return read_results(tmp_path)["tag"].to_list().count(tag)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, "abcd")) == [5] * 4


@pytest.mark.parametrize("content", [b"", b"not parquet", RELEASED.read_bytes()[:500], None])
def test_an_unreadable_file_is_named_and_skipped(tmp_path, caplog, content):
    RunWriter(tmp_path).add([row()])
    pl.DataFrame({"foreign": [1]}).write_parquet(tmp_path / "bad.parquet")
    if content is not None:
        (tmp_path / "bad.parquet").write_bytes(content)
    assert len(read_results(tmp_path)) == 1
    assert "bad.parquet" in caplog.text


def test_a_newer_schema_is_refused_by_name(tmp_path):
    writer = RunWriter(tmp_path)
    writer.add([row(schema_version=2)])
    with pytest.raises(InputError, match=f"{writer.run_id}.*newer kcli"):
        read_results(tmp_path)


def test_a_folder_name_is_not_a_pattern(tmp_path):
    folder = tmp_path / "résultats [v1] *"
    RunWriter(folder).add([row()])
    assert len(read_results(folder)) == 1
