"""What the README and the manual show."""

import json
import re
from importlib.metadata import distribution
from statistics import geometric_mean

import polars as pl
import pytest
from matplotlib.image import imread

from kcli.cli.app import main
from kcli.cli.output import emit
from kcli.report.bench import bench_sections
from kcli.report.cells import number, words
from kcli.report.timings import case_options
from kcli.results import read_results
from kcli.results.schema import to_rows
from kcli.results.store import RunWriter
from tests.kcli.integrations.models import tiny_model
from tests.support import ROOT

README = ROOT / "README.md"
PUBLISHED = ROOT / "docs/results"

PEERS = {
    "flashinfer": "FlashInfer",
    "fa3": "FlashAttention-3",
    "flashmla": "FlashMLA",
    "vllm-cuda": "vLLM",
    "liger": "Liger",
    "cudnn": "dense cuDNN",
    "cudnn-unpaged": "cuDNN, unpaged",
    "sdpa-unpaged": "SDPA, unpaged",
}
RAGGED = "--batch 64 --heads 32 --kv-heads 8 --kv-len 65536 --lengths ragged --page-size 16"
DINOV2 = "--dinov2-layer 5 --dtype fp16 --grid 1x64x64 --head-dim 64 --heads 6 --video-start 1"
# A kernel alone stands for the mean of all its cases.
HEADLINES = [
    "decode",
    ("decode", "forward", RAGGED),
    ("decode", "forward", "--batch 64 --heads 32 --kv-dtype e4m3 --kv-heads 8 --page-size 16"),
    ("shared-prefix", "forward", "(none)"),
    "prefill",
    ("prefill", "forward", "--page-size 128"),
    ("prefill", "forward", "--batch 16 --kv-len 1024"),
    ("prefill", "forward", "--batch 1 --decodes 64 --kv-len 8192 --new-tokens 1024"),
    "mla",
    ("mla", "forward", "(none)"),
    ("mla", "forward", "--heads 128 --new-tokens 2"),
    ("merge", "forward", "(none)"),
    ("mta", "full", "--seq-len 4096"),
    ("mta-attention", "full", "(none)"),
    ("mta-step", "forward", "(none)"),
    ("sparse budget", "forward", "--max-error 0.03"),
    ("sparse budget", "forward", "--heads 6 --max-error 0.03 --pattern noise"),
    ("sparse budget", "forward", DINOV2),
]


@pytest.fixture(scope="module")
def races():
    """The published rows by kernel and stage, mode and options, and then by provider."""
    found = {}
    for row in to_rows(read_results(PUBLISHED)):
        key = words(row.kernel, row.stage), row.mode, case_options(row)
        found.setdefault(key, {})[row.provider] = row
    return found


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_its_heading():
    links = [
        (page.parent / path if path else page, anchor)
        for page in (README, ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md"))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    ]
    assert links
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links if anchor and anchor not in anchors(path)] == []


def test_every_kernel_is_published_and_each_race_is_from_one_run(races):
    assert {race["kcli"].kernel for race in races.values()} == {
        plugin.name for plugin in distribution("kcli-kernels").entry_points.select(group="kcli.plugins")
    }
    assert {len({row.run_id for row in race.values()}) for race in races.values()} == {1}


def test_the_page_of_figures_is_what_the_published_rows_give(tmp_path):
    page = tmp_path / "out/performance.md"
    assert main(["report", "--results", str(PUBLISHED), "--no-pictures", "-o", str(page)]) == 0
    assert (ROOT / "docs/performance.md").read_text() == page.read_text()
    assert list(page.parent.iterdir()) == [page]


def test_the_readmes_table_is_what_the_published_rows_give(races):
    def time(row):
        return f"{number(row.median_us)} µs" if row.median_us < 1000 else f"{number(row.median_us / 1000)} ms"

    def strongest(race):
        peers = [row for row in race.values() if row.role == "peer" and row.median_us]
        peer = min(peers, key=lambda row: row.median_us)
        return peer, peer.median_us / race["kcli"].median_us

    wanted = []
    for key in HEADLINES:
        if isinstance(key, str):
            leads = [strongest(race)[1] for (kernel, *_), race in races.items() if kernel == key]
            wins = f"each case's; it wins {sum(lead < 1 for lead in leads)} of {len(leads)}"
            wanted.append(f"| {wins} | {number(geometric_mean(leads))}× |")
        else:
            peer, lead = strongest(races[key])
            name = PEERS.get(peer.provider, peer.provider)
            wanted.append(f"{time(races[key]['kcli'])} | {name}, {time(peer)} | {number(lead)}× |")
    assert re.findall(r"^\| .*? \| (.*× \|)$", README.read_text(), re.MULTILINE) == wanted


def test_the_readme_names_the_versions_that_were_timed(races):
    names = {"torch": "torch", "triton": "Triton", "flashinfer-python": "FlashInfer", "vllm": "vLLM"}
    timed = {
        f"{names[name]} {version.partition('+')[0]}"
        for race in races.values()
        for row in race.values()
        for name, version in row.versions.items()
        if name in names
    }
    (speed,) = re.findall(r"^## Speed\n(.*?)^##", README.read_text(), re.MULTILINE | re.DOTALL)
    assert set(re.findall(rf"(?:{'|'.join(names.values())}) \d+\.\d+\.\d+", " ".join(speed.split()))) == timed


def test_the_readmes_sample_output_is_a_published_race(races, capsys):
    emit("table", [], bench_sections(list(races["decode", "forward", "--kv-len 1024"].values())))
    printed = [line.rstrip() for line in capsys.readouterr().out.strip().splitlines()]
    assert re.search(r"```text\n(.*?)```", README.read_text(), re.DOTALL)[1].splitlines() == printed


def manuals_command(page):
    (command,) = re.findall(
        r"^kcli ([^#\n]*docs/results[^#\n]*)", (ROOT / "docs/toolkit" / page).read_text(), re.M
    )
    return command.replace("docs/results", str(PUBLISHED)).split()


def test_the_manuals_command_draws_the_published_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*manuals_command("results.md"), "--kernel", "mta", "--metric", "speed"]) == 0
    page = tmp_path / "results/h100.md"
    pictures = [page.parent / path for path in re.findall(r"!\[.*\]\((.*)\)", page.read_text())]
    (in_readme,) = re.findall(r"!\[.*\]\(docs/(.*)\)", README.read_text())
    assert in_readme in [picture.name for picture in pictures]
    assert all(imread(picture).std() > 0.05 for picture in pictures)  # none is blank


def test_the_manuals_comparison_finds_a_slower_case_among_the_published_rows(tmp_path, monkeypatch, capsys):
    rows = to_rows(read_results(PUBLISHED).with_columns(pl.col("row_id") + " again"))
    (slowed,) = (
        row for row in rows if (row.kernel, row.provider, case_options(row)) == ("decode", "kcli", RAGGED)
    )
    slowed.median_us *= 1.2
    slowed.samples_us = [1.2 * sample for sample in slowed.samples_us]
    monkeypatch.chdir(tmp_path)
    writer = RunWriter(tmp_path / "results")
    writer.add(rows)
    writer.finish()
    assert main([*manuals_command("comparing.md"), "--format", "json"]) == 1
    changed = [
        pair for pair in json.loads(capsys.readouterr().out) if pair["verdict"] in ("slower", "faster")
    ]
    assert [(pair["params"]["kv_len"], pair["verdict"]) for pair in changed] == [(65536, "slower")]
    assert changed[0]["ratio"] == pytest.approx(1.2)


@pytest.mark.gpu
def test_the_library_examples_run(tmp_path):
    in_transformers, *examples = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    tiny_model("llama").save_pretrained(tmp_path)
    names, shapes = {"MODEL": tmp_path}, []
    exec(in_transformers, names)
    assert names["model"].generate(max_new_tokens=2, bos_token_id=1).shape == (1, 3)
    for example in examples:
        exec(example, names)
        assert names["out"].isfinite().all()
        shapes.append(names["out"].shape)
    assert shapes == [(2, 32, 128), (1, 7680, 4, 128)]
