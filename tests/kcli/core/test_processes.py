"""Calling a function in a new process."""

from kcli.core import processes


def test_what_it_prints_is_shown_until_it_has_answered(tmp_path):
    program = "import atexit, os; os.write(2, b'working'); atexit.register(os.write, 2, b'leaked')"
    with (tmp_path / "printed").open("wb") as file:
        processes.call("builtins:exec", program, stderr=file)
    assert (tmp_path / "printed").read_text() == "working"
