import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from kcli.report.plot import files
from tests.kcli import toy
from tests.kcli.stored import row, store
from tests.support import run_python


def sweep(**changes):
    medians = {"kcli": 1, "eager": 4}
    return [row(n * k, n, provider, **changes) for n in (32, 64, 128) for provider, k in medians.items()]


@pytest.fixture
def drawn(kcli, monkeypatch):
    """Runs `plot`, and returns the result with each saved figure by its file's name."""

    def run(options="", *more):
        figures, save = {}, files._save
        with monkeypatch.context() as patch:
            patch.setattr(files, "_save", lambda f, path: figures.update({path.name: f}) or save(f, path))
            result = kcli(f"plot uninstalled {options}", *more)
        assert result.code == 0, result.err
        assert [Path(line).name for line in result.out.splitlines() if Path(line).exists()] == list(figures)
        result.figures = figures
        return result

    return run


def lines(figure, panel=0):
    return [line for line in figure.axes[panel].lines if line.get_marker() not in ("x", "None")]


def texts(path):
    return " ".join(ElementTree.parse(path).getroot().itertext())


@pytest.mark.parametrize(
    ("metric", "unit", "values"),
    [
        ("speed", "µs", [[32, 64, 128], [128, 256, 512]]),
        ("memory", "MiB", [[32, 64, 128]] * 2),
        ("bandwidth", "GB/s", [[3125, 1562.5, 781.25], [781.25, 390.6, 195.3]]),
        ("speedup", "×", [[4, 4, 4]]),
    ],
)
def test_each_metric_draws_the_stored_values_in_its_unit(drawn, metric, unit, values):
    store(sweep()[::-1])
    figure = drawn(f"--metric {metric}").figures[f"uninstalled_{metric}_forward_token_length.png"]
    assert f"({unit})" in figure.axes[0].get_ylabel()
    assert np.allclose([line.get_ydata() for line in lines(figure)], values, rtol=0.002)
    assert lines(figure)[0].get_xdata().tolist() == [32, 64, 128]


def test_bands_span_p20_to_p80_and_the_ceiling_is_drawn(drawn):
    store(sweep(p20_us=10.0, p80_us=900.0))
    speed, bandwidth = drawn("--metric speed,bandwidth").figures.values()
    assert set(speed.axes[0].collections[0].get_paths()[0].vertices[:, 1]) == {10, 900}
    assert list(bandwidth.axes[0].lines[-1].get_ydata()) == [3000, 3000]


def test_the_caption_gives_the_kernels_figures(drawn):
    rows = sweep()
    for each in rows:
        each.extra["figures"] = {"recall": each.median_us / 256, "error": 0.5}
    store(rows)
    (figure,) = drawn().figures.values()
    caption = " ".join(figure.texts[-1].get_text().split())
    assert "kcli's error: 0.5. kcli's recall: 0.125 to 0.5." in caption


def test_ligers_spellings_and_file_names(drawn):
    store([each for mode in ("forward", "backward", "full") for each in sweep(mode=mode)])
    line = "--sweep-mode token_length --gpu-filter made-up --metric-name"
    assert [name.split("_")[2] for name in drawn(f"{line} speed").figures] == ["forward", "backward", "full"]
    assert list(drawn(f"{line} memory").figures) == ["uninstalled_memory_full_token_length.png"]
    assert list(drawn(f"{line} memory --kernel-operation-mode backward").figures) == [
        "uninstalled_memory_backward_token_length.png"
    ]


def test_models_are_bars(drawn):
    def labels(model):
        return {"axis": "model", "sweep_mode": "model_config", "model": model, "model_fields": ["heads"]}

    models = {"small": 8, "large": 64}
    store([row(heads, fields={"heads": heads}, extra=labels(model)) for model, heads in models.items()])
    (axes,) = drawn().figures["uninstalled_speed_forward_model_config.png"].axes
    assert [label.get_text() for label in axes.get_xticklabels()] == list(models)
    assert [round(bar.get_height()) for bar in axes.patches] == [8, 64]


def unswept(*cases):
    return [row(10.0 * (n + 1), fields=case, extra={}) for n, case in enumerate(cases)]


def test_cases_that_share_no_axis_are_named_bars(drawn, tmp_path):
    store(
        unswept(
            {"grid": (21, 54, 64), "heads": 24, "pattern": "objects", "beta": 0.5},
            {"grid": (8, 24, 40), "heads": 8, "pattern": "objects", "beta": 0.5},
            {"grid": (8, 24, 40), "heads": 8, "pattern": "$a\nb$", "beta": 1.5},
        )
    )
    (axes,) = drawn("--metric speed").figures["uninstalled_speed_forward_token_length.png"].axes
    assert np.allclose([bar.get_height() for bar in axes.patches], [10, 20, 30], rtol=0.002)
    assert [" ".join(label.get_text().split()) for label in axes.get_xticklabels()] == [
        "beta=0.5 grid=21x54x64 heads=24 pattern=objects",
        "beta=0.5 grid=8x24x40 heads=8 pattern=objects",
        "beta=1.5 grid=8x24x40 heads=8 pattern=$a b$",
    ]


def test_only_the_newest_named_cases_are_drawn(drawn):
    store(unswept(*({"heads": n, "batch": n} for n in range(6))))
    result = drawn("--metric speed")
    (figure,) = result.figures.values()
    assert np.allclose([bar.get_height() for bar in figure.axes[0].patches], [30, 40, 50, 60], rtol=0.002)
    assert "newest 4 of 6" in result.err


def test_without_a_sweep_the_axis_is_a_field_that_changes_alone(drawn):
    sizes = [(1, 1, 1), (2, 1, 1), (1, 2, 2), (1, 3, 3)]
    store(unswept(*(dict(zip(("heads", "batch", "pages"), size, strict=True)) for size in sizes)))
    (figure,) = drawn("--metric speed").figures.values()
    assert figure.axes[0].get_xlabel() == "heads"
    assert lines(figure)[0].get_xdata().tolist() == [1, 2]


def test_a_provider_keeps_its_colour_whoever_else_is_drawn(drawn):
    store([*sweep(), *(row(1, n, name) for n in (32, 64) for name in ("alpha", "zeta"))])
    everyone, alone = (lines(*drawn(options).figures.values()) for options in ("", "--provider zeta"))
    assert everyone[-1].get_color() == alone[0].get_color()
    assert len({line.get_color() for line in everyone}) == 4


def test_the_figure_names_its_device_parameters_and_failures_as_plain_text(drawn):
    name = r"_$\odd$<b>"
    store(
        [
            *sweep(),
            row(5, 32, name, flags=["throttled"]),
            row(length=64, provider=name, status="oom"),
            row(provider="gone", status="missing"),
        ]
    )
    text = texts(drawn("--format SVG").out.strip())
    assert all(
        word in text for word in ("Made-up GPU", "dtype=bf16", name, " oom ", "throttled", "gone (missing)")
    )


def test_a_kernels_name_cannot_lead_out_of_the_folder(kcli, tmp_path):
    store(sweep(kernel="../../a/b"))
    assert Path(kcli(f"plot ../../a/b --output {tmp_path}/plots").out.strip()).parent == tmp_path / "plots"


def test_other_settings_get_panels_and_a_field_filters_them(drawn):
    store([each for batch in range(1, 9) for each in sweep(fields={"batch": 1024 * batch})])
    result = drawn()
    assert [len(figure.axes) for figure in result.figures.values()] == [8]  # each with its strip
    assert "4 of 8 series" in result.err
    (figure,) = drawn("--batch 2k,1024 --dtype=BFloat16").figures.values()
    assert [axes.get_title() for axes in figure.axes[::2]] == ["batch=1024", "batch=2048"]
    (figure,) = drawn("--x batch --length 64").figures.values()
    assert len(lines(figure)[0].get_xdata()) == 8


def test_devices_and_tags_are_never_mixed_silently(drawn):
    store(sweep(device="Older GPU"), "old")
    store(sweep(), "old")
    store([*sweep(), row(7, 32)], "new")
    result = drawn()
    assert "picks another: Older GPU" in result.err and "picks another: old" in result.err
    assert [round(line.get_ydata()[0]) for line in lines(*result.figures.values())] == [7, 128]
    assert len(lines(*drawn("--tag old,new").figures.values())) == 4


def test_untagged_rows_go_by_none_unless_that_is_a_tag(drawn, kcli):
    def first_times(options):
        return {round(line.get_ydata()[0]) for line in lines(*drawn(options).figures.values())}

    store([*sweep(), row(5, 32)])
    store([*sweep(), row(7, 32)], "new")
    assert "picks another: none" in drawn().err
    assert first_times("--tag none") == {5, 128}
    assert first_times("--tag None,new") == {5, 7, 128}
    assert "1 slower" in kcli("compare none new").out
    store([*sweep(), row(9, 32)], "none")
    assert first_times("--tag none") == {9, 128}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a kernel (stored: uninstalled)"),
        ("uninstaled", "did you mean 'uninstalled'?"),
        ("uninstalled --gpu-filter H100", "stored: Made-up GPU"),
        ("uninstalled --mode full", "stored: forward"),
        ("uninstalled --provider liger", "stored: eager, kcli"),
        ("uninstalled --tag v1", "stored: none"),
        ("uninstalled --length 7", "stored: 32, 64, 128"),
        ("uninstalled --lenght 32", "did you mean 'length'?"),
        ("uninstalled --x heads", "choices: length, dtype"),
        ("uninstalled --sweep-mode model_config", "stored: token_length over length"),
        ("uninstalled --metric speed-up --provider kcli", "two providers"),
        ("uninstalled --format jpg", "choices: png, svg"),
        ("uninstalled --output a.png", "must be a folder"),
        ("uninstalled --output /dev/null/a", "cannot write"),
    ],
)
def test_a_filter_that_matches_nothing_says_what_is_there_and_draws_nothing(kcli, tmp_path, line, message):
    store(sweep())
    result = kcli(f"plot {line}")
    assert (result.code, result.out, list(tmp_path.rglob("*.png"))) == (2, "", [])
    assert message in result.err


def test_the_report_holds_every_kernels_table_and_pictures(kcli, tmp_path):
    store([row(9, 16, extra={"code": "older"}), *sweep(), *sweep(kernel="a (b)")])
    page = Path(kcli("report --output", str(tmp_path / "my report.md")).out.strip())
    pictures = re.findall(r"!\[.*\]\((\S+)\)", page.read_text())
    assert len(pictures) == 8
    assert all((tmp_path / picture.replace("%20", " ")).is_file() for picture in pictures)
    assert page.read_text().count("| --dtype bf16 --length 64 | 64.0 | 255.9 | 4.00× |") == 2
    assert "--length 16 " not in page.read_text()
    assert "In none of these cases." in page.read_text()


def test_the_report_sums_up_each_peer_and_lists_every_case_that_one_wins(kcli):
    times = {(1, "kcli"): 10, (1, "added"): 80, (2, "kcli"): 10, (2, "added"): 5, (4, "kcli"): 10}
    extra = {"defaults": {"length": 1, "dtype": "bf16"}}
    rows = [row(time, *case, noise=0, extra=extra) for case, time in times.items()]
    rows += [row(1, 2, "copy", role="floor"), row(length=4, provider="added", status="wrong", reason="no")]
    store(rows)
    page = Path(kcli("report --metric Speed").out.strip()).read_text()
    summary = [line for line in page.split("\n## ")[1].splitlines() if line.startswith("| uninstalled")]
    assert summary == [
        "| uninstalled | forward | added | 2 | 1 | 0.50× | 2.00× | 8.00× |",
        "| uninstalled | forward | --length 2 | added | 10.0 | 5.00 | 0.500× |",
    ]
    assert page.count("![") == 1


def test_the_report_says_where_a_slower_peer_needs_less_host_time_or_memory(kcli):
    costs = {
        (1, "kcli"): (20, 1), (1, "added"): (8, 1),
        (2, "kcli"): (20, 4), (2, "added"): (19, 3),
        (4, "kcli"): (20, 4), (4, "added"): (None, 9),
    }  # fmt: skip
    extra = {"defaults": {"length": 1, "dtype": "bf16"}}
    rows = [
        row(10, *case, noise=0, extra=extra, host_us=host, peak_memory_bytes=mebibytes << 20)
        for case, (host, mebibytes) in costs.items()
    ]
    store(rows)
    page = Path(kcli("report --metric speed").out.strip()).read_text()
    table = page.split("### Where a peer costs less")[1].split("\n## ")[0]
    assert [line for line in table.splitlines() if line.startswith("| uninstalled")] == [
        "| uninstalled | forward | added | host µs | (none) | 2 of 2 | 20.0 | 8.00 |",
        "| uninstalled | forward | added | extra MiB | --length 2 | 1 of 3 | 4.00 | 3.00 |",
    ]


def test_of_two_values_too_close_to_label_the_rounder_gets_the_tick(drawn):
    store([row(10, length) for length in (1023, 1024, 2048, 4095, 4096, 4097, 8192)])
    (figure,) = drawn().figures.values()
    assert figure.axes[0].get_xticks().tolist() == [1024, 2048, 4096, 8192]


def test_the_reports_commands_repeat_its_cases(kcli, install):
    install(toy=toy.plugin())
    (first,) = kcli("bench toy --rows 3 --dtype fp16 --seed 5 --format json").records
    page = Path(kcli("report --metric speed").out.strip()).read_text()
    command, typed = (
        re.search(r"^kcli (.*) OPTIONS$", page, re.M)[1],
        re.search(r"^\| (--.*?) \|", page, re.M)[1],
    )
    (again,) = kcli(f"{command} {typed} --format json").records
    assert (again["params"], again["seed"]) == (first["params"], 5)


@pytest.mark.parametrize("line", ["plot uninstalled", "compare a a", "results show", "report"])
def test_reading_the_store_does_not_import_torch(line):
    store(sweep(), "a")
    process = run_python("-X", "importtime", "-m", "kcli", *line.split())
    assert process.returncode == 0
    assert not re.search(r"\| +torch$", process.stderr, re.MULTILINE)


def test_a_report_without_pictures_takes_no_metric(kcli):
    result = kcli("report --no-pictures --metric speed")
    assert (result.code, "--no-pictures leaves them all out" in result.err) == (2, True)


def test_the_strip_parts_close_rivals_and_leaves_a_far_one_off_its_scale(drawn):
    store([*sweep(), *(row(1.03 * n, n, "close") for n in (32, 64, 128))])
    (figure,) = drawn().figures.values()
    close, eager = (line for line in lines(figure, 1) if line.get_linestyle() != "None")
    assert np.allclose([close.get_ydata(), eager.get_ydata()], [[1.03] * 3, [4] * 3])
    low, high = figure.axes[1].get_ylim()
    assert 0.9 < low < 1 and 1.03 < high < 1.1
    assert sum(len(line.get_xdata()) for line in figure.axes[1].lines if not line.get_clip_on()) == 3


def test_no_two_providers_or_tags_look_alike(drawn):
    names = ["kcli", "flashinfer", "cudnn", "fa3", "liger", *(f"mine{n}" for n in range(4))]
    for tag in ("before", "after"):
        store([row(n, n, name) for name in names for n in (32, 64)], tag)
    for options, count in (("", 9), ("--tag before,after", 18), ("--tag before,after --provider kcli", 2)):
        assert len({line.get_color() for line in lines(*drawn(options).figures.values())}) == count
