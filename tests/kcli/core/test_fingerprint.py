import importlib
import sys
from pathlib import Path

import pytest

from kcli.core import registry
from kcli.core.fingerprint import fingerprint, input_files

SOURCES = {
    "pack/__init__.py": "from pack.used import run\nfrom pack.unused import other\n",
    "pack/plugin.py": "import json, peer\nfrom pack import run\ndef late():\n    from .lazy import more\n"
    "    from heavy.inner import thing\n    import library\n",
    "pack/used.py": "from .tiles import BLOCK\nimport helper\ndef run(): ...\n",
    "pack/tiles.py": "BLOCK = 64\n",
    "pack/lazy.py": "SOURCE = '../csrc/beside.cpp'\n",
    "pack/csrc/kernel.cu": "//",
    "pack/tiles.json": "{}",
    "pack/build/kernel.so": "made",
    "pack/results/rows.parquet": "made",
    "csrc/beside.cpp": "//",
    "notes.txt": "unnamed",
    "pack/unused.py": "def other(): ...\n",
    "helper.py": "",
    "peer.py": "",
    "heavy/__init__.py": "raise SystemExit('imported')\n",
    "heavy/inner.py": "",
    "target/library.py": "",
    "target/library-1.dist-info/RECORD": "",
}
IGNORED = (
    "pack/unused.py",
    "peer.py",
    "target/library.py",
    "pack/build/kernel.so",
    "pack/results/rows.parquet",
    "notes.txt",
)


@pytest.mark.parametrize("edited", [name for name in SOURCES if "__" not in name and "RECORD" not in name])
def test_it_changes_with_all_that_a_plugin_imports_and_nothing_else(tmp_path, monkeypatch, edited):
    for name, source in SOURCES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "target")
    for name in [name for name in sys.modules if name.split(".")[0] in ("pack", "helper", "peer")]:
        del sys.modules[name]
    importlib.import_module("pack.plugin")
    before = fingerprint(["pack.plugin"], ["peer"])
    (tmp_path / edited).write_text(SOURCES[edited] + "EDITED = 1\n")
    assert (fingerprint(["pack.plugin"], ["peer"]) == before) == (edited in IGNORED)


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("mta/scores/tiles.py", {"mta"}),
        ("mta/layer/bands.py", {"mta-attention", "mta-step"}),
        ("video/sparse/kernel.py", {"sparse"}),
        ("paged/mla/hopper/score.py", {"mla"}),
        ("paged/decode/kernel.py", {"decode", "mla", "prefill", "shared-prefix"}),
        ("paged/prefill/hopper/attend.py", {"decode", "mla", "prefill", "shared-prefix"}),
        (
            "runtime/device.py",
            {
                "decode",
                "merge",
                "merge-states",
                "mla",
                "mta",
                "mta-attention",
                "mta-step",
                "prefill",
                "reblock",
                "shared-prefix",
                "sparse",
            },
        ),
    ],
)
def test_an_edit_renews_the_built_in_kernels_that_it_touches(monkeypatch, edited, changed):
    def codes():
        return {plugin.name: plugin.code for plugin in registry.load_all()[0]}

    before, read = codes(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.match(f"kernels/{edited}"))
    assert {name for name, code in codes().items() if code != before[name]} == changed


def test_a_file_that_a_case_names_has_a_stamp(tmp_path):
    params = {"qkv": str(tmp_path / "layer.pt"), "text": "~nobody" * 99, "rows": 3}
    (tmp_path / "layer.pt").write_text("one")
    before = input_files(params)
    (tmp_path / "layer.pt").write_text("other")
    assert list(before) == ["qkv"]
    assert input_files(params) != before
