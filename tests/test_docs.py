"""What the README and the manual show."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"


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


@pytest.mark.gpu
def test_the_library_examples_run():
    names, shapes = {}, []
    for example in re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL):
        exec(example, names)
        assert names["out"].isfinite().all()
        shapes.append(names["out"].shape)
    assert shapes == [(2, 32, 128), (1, 7680, 4, 128)]
