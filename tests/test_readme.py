"""What the README shows."""

import re
from pathlib import Path

import pytest

README = (Path(__file__).parents[1] / "README.md").read_text()


@pytest.mark.gpu
def test_the_library_examples_run():
    names, shapes = {}, []
    for example in re.findall(r"```python\n(.*?)```", README, re.DOTALL):
        exec(example, names)
        assert names["out"].isfinite().all()
        shapes.append(names["out"].shape)
    assert shapes == [(2, 32, 128), (1, 7680, 4, 128)]
