"""`kcli results`, and Liger's CSV in both directions."""

import csv
import io
import os
from pathlib import Path

import pytest

from kcli.results import liger, read_results
from tests.kcli.results.test_store import RELEASED
from tests.kcli.stored import row, store

CONFIG = '{"B": 2, "dtype": "torch.bfloat16"}'
LINES = [
    [
        "norm",
        provider,
        "full",
        metric,
        unit,
        "L",
        "length",
        length,
        *values,
        CONFIG,
        "GPU é",
        "2025-04-30 17:12:01",
        "0.5",
    ]
    for provider in ("liger", "=torch")
    for length in ("1024", "2048")
    for metric, unit, values in (("speed", "ms", ("1.234", "0.5", "2.0")), ("memory", "MB", ("10.5",) * 3))
]


def saved(lines=LINES, header=liger.COLUMNS, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *lines])
    return text.getvalue()


def changed(column, value):
    position = liger.COLUMNS.index(column)
    return saved([*LINES[:-1], [*LINES[-1][:position], value, *LINES[-1][position + 1 :]]])


@pytest.fixture
def imported(kcli, tmp_path):
    def run(content, options=""):
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return kcli(f"results import {tmp_path}/in.csv {options}")

    return run


def stored():
    return read_results(os.environ["KCLI_RESULTS"])


def test_ligers_csv_is_stored_in_our_units_plots_and_comes_back_whole(imported, kcli):
    assert imported(saved()).code == 0
    assert stored().select("median_us", "p20_us", "peak_memory_bytes").rows() == [(1234, 500, 11010048)] * 4
    assert stored()["params"][0] == '{"B": 2, "L": 1024, "dtype": "torch.bfloat16"}'
    assert len(kcli("plot norm --metric all --dtype bf16").out.splitlines()) == 3
    exported = kcli("results export --format liger").out
    assert exported == saved().replace(",=torch", ",'=torch")
    assert "Imported 0 row(s)" in imported(exported).err


@pytest.mark.parametrize(
    "content",
    [
        saved(),
        "\ufeff" + saved(lineterminator="\r\n"),
        saved(lineterminator="\r"),
        saved(delimiter="\t", quoting=csv.QUOTE_ALL),
        "sep=;\n"
        + saved([[*c[:8], *(y.replace(".", ",") for y in c[8:11]), *c[11:]] for c in LINES], delimiter=";"),
        "Results,,\n\n" + saved([[], *LINES, [""] * 15]),
        saved([c[::-1] for c in LINES[::-1]], [f" {name.upper()}" for name in liger.COLUMNS[::-1]]),
        saved().replace("1.234", "1.23400000001").replace(",1024,", ",1024.0,"),
        saved() + saved(),
    ],
)
def test_the_same_results_however_saved_add_nothing(imported, content):
    imported(saved())
    assert "Imported 0 row(s); 4 were already stored" in imported(content).err
    assert len(list(Path(os.environ["KCLI_RESULTS"]).iterdir())) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not Liger's CSV"),
        (saved([]), "holds no results"),
        (saved().encode("utf-16"), "save it as CSV UTF-8"),
        (saved().encode("cp1252"), "save it as CSV UTF-8"),
        (saved().replace("gpu_name", "gpu"), "column gpu_name"),
        (saved()[:-45], "line 9"),
        (changed("timestamp", "4/5/2025 17:12"), "line 9: timestamp is '4/5/2025 17:12'"),
        (changed("y_value_50", "1,234"), "line 9: y_value_50 is '1,234'"),
        (changed("y_value_50", "nan"), "y_value_50 is 'nan'"),
        (changed("x_value", "2.048"), "thousands separator"),
        (changed("metric_unit", "GB"), "'memory' in 'GB'"),
        (changed("kernel_name", ""), "kernel_name is empty"),
        (changed("extra_benchmark_config_str", "[1]"), "not a JSON object"),
        (RELEASED.read_bytes()[:500], "not a readable results file"),
    ],
)
def test_a_bad_file_is_refused_whole_with_its_cause(imported, content, message):
    result = imported(content)
    assert (result.code, len(result.err.splitlines())) == (2, 1)
    assert message in result.err
    assert not Path(os.environ["KCLI_RESULTS"]).exists()


def test_imports_compare_under_their_tags(imported, kcli):
    imported(saved(), "--tag old")
    imported(saved().replace("1.234,0.5,2.0", "9,8,10"), "--tag new")
    assert [pair["verdict"] for pair in kcli("compare old new --format json").records] == ["slower"] * 4


def test_our_rows_export_in_ligers_units_and_axes(kcli):
    by_model = {"axis": "model", "model": "tiny", "model_fields": ["dtype"]}
    store(
        [
            row(2500, noise=0),
            row(length=1, status="oom"),
            row(length=3, peak_memory_bytes=None, extra=by_model),
        ]
    )
    records = csv.DictReader(io.StringIO(kcli("results export --format liger").out))
    columns = ("metric_unit", "x_name", "x_value", "extra_benchmark_config_str", "y_value_50")
    found = [tuple(record[name] for name in columns) for record in records]
    assert found[:2] == [
        ("ms", "length", "256", '{"dtype": "bf16"}', "2.5"),
        ("MB", "length", "256", '{"dtype": "bf16"}', "256.0"),
    ]
    assert [line[:4] for line in found[2:]] == [("ms", "model_config", "tiny", '{"length": 3}')]


def test_a_released_file_moves_between_stores_unchanged(kcli, tmp_path):
    for line in (
        f"import {RELEASED}",
        f"import {RELEASED}",
        f"export {tmp_path}/all.parquet",
        "show",
        "list",
    ):
        assert kcli(f"results {line}").code == 0
    assert kcli(f"results import {tmp_path}/all.parquet --results {tmp_path}/other").code == 0
    assert read_results(tmp_path / "other").equals(read_results(RELEASED.parent))


def test_export_replaces_no_file_unasked(kcli, tmp_path):
    store([row()])
    (file := tmp_path / "mine.csv").write_text("mine")
    assert (kcli(f"results export {file}").code, file.read_text()) == (2, "mine")
    assert kcli(f"results export {file} --overwrite").code == 0
    assert next(csv.DictReader(io.StringIO(file.read_text())))["provider"] == "kcli"


def test_list_and_show(kcli):
    first = store([row(), row(length=1, status="crashed", reason="boom")], "a")
    store([row(kernel="other")])
    runs = kcli("results list --format json").records
    assert [(run["tag"], run["rows"], run["failed"]) for run in runs] == [("a", 2, 1), (None, 1, 0)]
    assert first in kcli("results list").out
    assert "kcli crashed at length=1: boom" in kcli("results show a").out
    assert [record["kernel"] for record in kcli("results show --format json").records] == ["other"]
    assert "stored: other, uninstalled" in kcli("results show --kernel decode").err


def test_a_wide_table_fits_80_columns_with_its_numbers_whole(kcli):
    providers = ("kcli", "eager", "torch.compile", "vllm-triton", "vllm-cuda", "flashinfer", "torch.add")
    store([row(12345, n, name, 0, fields={"head_dim": n}) for n in (1, 4096) for name in providers])
    out = kcli("results show").out
    assert (max(map(len, out.splitlines())) <= 80, out.count("12345")) == (True, 14)


def test_a_table_of_many_cases_shows_the_kernels_figures_beside_its_time(kcli):
    store([row(length=256, extra={"figures": {"recall": 0.8125}}), row(length=512)], "priced")
    lines = kcli("results show priced --format markdown").out.splitlines()
    assert [line.split("|")[-2].strip() for line in lines if line.startswith("|")][::2] == ["recall", "0.812"]


@pytest.mark.parametrize("figure", [float("nan"), float("inf"), -float("inf")])
def test_a_figure_that_is_no_number_leaves_the_store_readable(kcli, figure):
    rows = [row(length=length) for length in (32, 64)]
    for each in rows:
        each.extra |= {"figures": {"error": figure}, "model": ': NaN, "Infinity"'}
    store(rows, "a")
    for command in ("plot uninstalled", "compare a a", "report", "results list"):
        assert kcli(command).code == 0
    extra = kcli("results show a --format json").records[0]["extra"]
    assert (extra["figures"], extra["model"]) == ({"error": None}, ': NaN, "Infinity"')
