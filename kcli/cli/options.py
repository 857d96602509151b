"""The options that commands share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kcli.core.errors import InputError, match_name
from kcli.core.spelling import split_list
from kcli.core.statuses import MODES, SWEEP_MODES
from kcli.report.table import FORMATS

if TYPE_CHECKING:
    from kcli.core.registry import LoadedPlugin


def _known_format(text: str) -> str:
    return match_name("format", "markdown" if text.lower() == "md" else text, FORMATS)


def _known_sweep_mode(text: str | None) -> str | None:
    return None if text is None else match_name("sweep mode", text, SWEEP_MODES)


def _usable_seed(seed: int) -> int:
    if not 0 <= seed <= 2**62:
        raise InputError(f"--seed is {seed}, but must be from 0 to 2^62")
    return seed


def _storable_tag(text: str | None) -> str | None:
    if text and text.encode(errors="replace").decode() != text:
        raise InputError(f"--tag is {text!r}, which is not valid UTF-8")
    return text or None


Format = Annotated[
    str, typer.Option("--format", metavar="|".join(FORMATS), callback=_known_format, help="How to print.")
]
Device = Annotated[str, typer.Option("--device", metavar="auto|cpu|cuda:N", help="Where to run.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", callback=_usable_seed, help="Seeds the inputs.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks.")]
KernelName = Annotated[
    str | None, typer.Argument(metavar="KERNEL", help="One that `kcli list` shows.", show_default=False)
]
Providers = Annotated[
    list[str] | None, typer.Option("--provider", metavar="NAME,...", help="Only these providers.")
]
Modes = Annotated[list[str] | None, typer.Option("--mode", metavar="|".join(MODES), help="Only these modes.")]
SweepMode = Annotated[
    str | None,
    typer.Option(
        "--sweep-mode", metavar="NAME", callback=_known_sweep_mode, help="token_length, or model_config."
    ),
]
Results = Annotated[
    str, typer.Option("--results", metavar="DIR", envvar="KCLI_RESULTS", help="Where rows are stored.")
]
NewTag = Annotated[
    str | None,
    typer.Option("--tag", metavar="TEXT", callback=_storable_tag, help="A label stored with each row."),
]
StoredKernels = Annotated[
    list[str] | None, typer.Option("--kernel", metavar="NAME,...", help="Only these kernels.")
]
StoredRuns = Annotated[
    list[str] | None, typer.Option("--run", metavar="ID,...", help="Only these runs; `latest` is the last.")
]
StoredDevice = Annotated[
    list[str] | None,
    typer.Option("--gpu-filter", "--device", metavar="TEXT", help="Only devices with this in their name."),
]


def path(text: str, option: str = "--results") -> Path:
    if not text.strip():
        raise InputError(f"{option} is empty, but must name a {'file' if option == 'FILE' else 'folder'}")
    return Path(text).expanduser()


def require_kernel_or_all(kernel_name: str | None, everything: bool) -> None:
    from kcli.core import registry

    if kernel_name is None and not everything:
        raise InputError(f"name a kernel ({', '.join(registry.installed())}), or pass --all")


def choose(kind: str, typed: Sequence[str] | None, names: Iterable[str]) -> list[str]:
    """The names in an option that may be repeated, or hold a list."""
    known = list(dict.fromkeys(names))
    return [match_name(kind, piece, known) for text in typed or () for piece in split_list(text)]


def choose_metrics(typed: Sequence[str]) -> list[str]:
    """With "all" left in, since it asks only for those that the rows have."""
    from kcli.report.plot.metrics import METRICS

    respelt = [text.lower().replace("speedup", "speed-up") for text in typed]
    return list(dict.fromkeys(choose("metric", respelt, [*METRICS, "all"])))


def choose_providers(typed: Sequence[str] | None, plugins: Sequence["LoadedPlugin"]) -> list[str]:
    stages = [stage for plugin in plugins for stage in plugin.stages.values()]
    return choose("provider", typed, (name for stage in stages for name in stage.providers))


def choose_modes(typed: Sequence[str] | None, plugins: Sequence["LoadedPlugin"]) -> list[str]:
    from kcli.correctness.calls import modes_of

    modes = choose("mode", typed, MODES)
    offered = {mode for plugin in plugins for stage in plugin.stages.values() for mode in modes_of(stage)}
    if absent := [mode for mode in modes if mode not in offered]:
        raise InputError(f"--mode is {absent[0]}, but {', '.join(k.name for k in plugins)} has no gradients")
    return modes
