"""The commands, and the one place where errors become a line and an exit code."""

import logging
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from kcli.cli import results
from kcli.cli.bench import bench
from kcli.cli.compare import compare
from kcli.cli.kernel_command import KernelCommand
from kcli.cli.listing import list_kernels
from kcli.cli.new import new
from kcli.cli.output import notice
from kcli.cli.plot import FIELDS_AS_OPTIONS, plot
from kcli.cli.profile import profile
from kcli.cli.report import report
from kcli.cli.sweep import sweep
from kcli.cli.tune import tune
from kcli.cli.verify import verify
from kcli.core.errors import InputError, one_line

app = typer.Typer(
    help="Check and time Triton attention kernels against their references and their peers.",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plugins' help is text, not markup
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        versions = [f"{name} {metadata.version(name)}" for name in ("torch", "triton")]
        print(f"kcli {metadata.version('kcli-kernels')} ({', '.join(versions)})")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


app.command("list")(list_kernels)
app.command(cls=KernelCommand)(verify)
app.command(cls=KernelCommand)(bench)
app.command(cls=KernelCommand)(sweep)
app.command(cls=KernelCommand)(profile)
app.command(cls=KernelCommand)(tune)
app.command(context_settings=FIELDS_AS_OPTIONS)(plot)
app.command()(compare)
app.command()(report)
app.command()(new)
app.add_typer(results.app, name="results")


def _respell(arg: str) -> str:
    """--kv_len is --kv-len."""
    option, equals, value = arg.partition("=")
    return option.replace("_", "-") + equals + value if option.startswith("--") else arg


def main(argv: Sequence[str] | None = None) -> int:
    args = list(sys.argv[1:] if argv is None else argv)
    # Taken here, so that it works anywhere on the line and also covers the loading of plugins.
    debug = "--debug" in args
    args = [_respell(arg) for arg in args if arg != "--debug"]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kcli").setLevel(logging.DEBUG if debug else logging.WARNING)
    try:
        return int(
            app(args if args not in ([], ["results"]) else [*args, "--help"], "kcli", standalone_mode=False)
            or 0
        )
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        if debug:
            traceback.print_exc()
        # Typer's usage errors have no public base class that is the same in all its versions.
        if usage_message := getattr(error, "format_message", None):
            message, code = usage_message(), 2
        elif isinstance(error, InputError):
            message, code = str(error), 2
        else:
            message, code = f"{one_line(error)} (--debug shows where)", 1
        notice(f"error: {' '.join(message.splitlines())}")
        return code
