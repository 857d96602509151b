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
}
RAGGED = "--batch 64 --heads 32 --kv-heads 8 --kv-len 65536 --lengths ragged --page-size 16"
DINOV2 = "--dinov2-layer 5 --dtype fp16 --grid 1x64x64 --head-dim 64 --heads 6 --video-start 1"
HEADLINES = [
    ("decode", "forward", RAGGED, "fa3"),
    ("decode", "forward", "--batch 64 --heads 32 --kv-dtype e4m3 --kv-heads 8 --page-size 16", "flashinfer"),
    ("shared-prefix", "forward", "(none)", "fa3"),
    ("prefill", "forward", "(none)", "fa3"),
    ("prefill", "forward", "--page-size 128", "fa3"),
    ("prefill", "forward", "--head-dim 192 --heads 16 --kv-heads 16 --v-head-dim 128", "fa3"),
    ("prefill", "forward", "--batch 1 --decodes 64 --kv-len 8192 --new-tokens 1024", "fa3"),
    ("mla", "forward", "(none)", "flashmla"),
    ("mla", "forward", "(none)", "flashinfer"),
    ("mla", "forward", "--heads 128 --new-tokens 2", "fa3"),
    ("merge", "forward", "(none)", "flashinfer"),
    ("merge", "forward", "(none)", "vllm-cuda"),
    ("mta", "full", "--seq-len 4096", "torch.compile"),
    ("mta", "full", "--seq-len 4096", "liger"),
    ("mta-attention", "full", "(none)", "torch.compile"),
    ("mta-step", "forward", "(none)", "torch.compile"),
    ("sparse budget", "forward", "--max-error 0.03", "cudnn"),
    ("sparse budget", "forward", "--max-error 0.03 --pattern noise", "cudnn"),
    ("sparse budget", "forward", DINOV2, "cudnn"),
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
        for page in (README, *ROOT.glob("docs/*.md"))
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

    def speedup(race, peer):
        return race[peer].median_us / race["kcli"].median_us

    decoding = [race for key, race in races.items() if key[0] == "decode"]
    leads = [
        min(speedup(race, peer) for peer in ("flashinfer", "fa3") if race[peer].median_us)
        for race in decoding
    ]
    wanted = [f"| the better of FlashInfer and FlashAttention-3 | {number(geometric_mean(leads))}× |"]
    for *key, peer in HEADLINES:
        race, name = races[tuple(key)], PEERS.get(peer, peer)
        wanted.append(f"{time(race['kcli'])} | {name}, {time(race[peer])} | {number(speedup(race, peer))}× |")
    assert re.findall(r"^\| .*? \| (.*× \|)$", README.read_text(), re.MULTILINE) == wanted
    assert f"geometric mean of {len(decoding)} cases" in README.read_text()


def test_the_readmes_sample_output_is_a_published_race(races, capsys):
    emit("table", [], bench_sections(list(races["decode", "forward", "--kv-len 1024"].values())))
    printed = [line.rstrip() for line in capsys.readouterr().out.strip().splitlines()]
    assert re.search(r"```text\n(.*?)```", README.read_text(), re.DOTALL)[1].splitlines() == printed


def manuals_command(page):
    (command,) = re.findall(r"^kcli ([^#\n]*docs/results[^#\n]*)", (ROOT / "docs" / page).read_text(), re.M)
    return command.replace("docs/results", str(PUBLISHED)).split()


def test_the_manuals_command_draws_the_published_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*manuals_command("plotting.md"), "--kernel", "mta", "--metric", "speed"]) == 0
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
