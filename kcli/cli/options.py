"""The options that commands share."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kcli.core import entry_points
from kcli.core.errors import InputError, match_name
from kcli.core.spelling import parse_float, split_list
from kcli.core.statuses import MODES, SWEEP_MODES
from kcli.report.table import FORMATS

if TYPE_CHECKING:
    import torch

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


def positive_seconds(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a positive number of seconds")
    return value


def kernel_names(incomplete: str) -> list[str]:
    """For a shell's completion."""
    folder, slash, _ = incomplete.rpartition("/")
    files = (folder + slash + file.name for file in Path(folder + slash).expanduser().glob("*.py"))
    return [*entry_points.installed(), *sorted(files)]


Format = Annotated[
    str, typer.Option("--format", metavar="|".join(FORMATS), callback=_known_format, help="How to print.")
]
Device = Annotated[str, typer.Option("--device", metavar="auto|cpu|cuda:N", help="Where to run.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", callback=_usable_seed, help="Seeds the inputs.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks.")]
_KERNEL = typer.Argument(
    metavar="KERNEL",
    help="One that `kcli list` shows, or a .py file that defines `plugin`.",
    show_default=False,
    autocompletion=kernel_names,
)
KernelName = Annotated[str | None, _KERNEL]
RequiredKernel = Annotated[str, _KERNEL]
Providers = Annotated[
    list[str] | None, typer.Option("--provider", metavar="NAME,...", help="Only these providers.")
]
RacedProviders = Annotated[
    list[str] | None,
    typer.Option("--provider", metavar="NAME|FILE.py,...", help="Only these. A file adds its `provider`."),
]
Cases = Annotated[
    str | None, typer.Option("--cases", metavar="FILE", help="JSON Lines or CSV, with a case in each row.")
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="NAME|FILE", help="Take the sizes of a model, or of a Hugging Face config.json."
    ),
]
Timing = Annotated[
    str, typer.Option("--timing", metavar="eager|graph", help="graph replays the calls from a CUDA graph.")
]
OneMode = Annotated[
    str | None, typer.Option("--mode", metavar="|".join(MODES), help="The fullest if left out.")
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
        kind = "file" if option in ("FILE", "--cases", "--trace") else "folder"
        raise InputError(f"{option} is empty, but must name a {kind}")
    return Path(text).expanduser()


def require_kernel_or_all(kernel_name: str | None, everything: bool) -> None:
    if kernel_name is None and not everything:
        raise InputError(f"name a kernel ({', '.join(entry_points.installed())}), or pass --all")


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
    """Those that are named, and those of the files."""
    names, files = entry_points.split_providers(typed)
    stages = [stage for plugin in plugins for stage in plugin.stages.values()]
    known = [name for stage in stages for name in stage.providers]
    chosen = [match_name("provider", name, dict.fromkeys(known)) for name in names]
    return [*chosen, *(entry_points.file_entry(file, "provider").name for file in files)]


def choose_racers(typed: Sequence[str] | None, plugins: Sequence["LoadedPlugin"]) -> list[str]:
    """Files alone join all the others, for which no names stand."""
    return choose_providers(typed, plugins) if entry_points.split_providers(typed)[0] else []


def choose_one_provider(typed: Sequence[str] | None, plugin: "LoadedPlugin") -> str:
    names = choose_providers(typed, [plugin]) or list(plugin.spec.providers)[:1]
    if len(names) > 1:
        raise InputError(f"--provider takes one provider here, not {', '.join(names)}")
    return names[0]


def choose_one_mode(typed: str | None, plugin: "LoadedPlugin") -> str:
    modes = choose_modes([typed] if typed else None, [plugin]) or [
        "full" if plugin.spec.gradients else "forward"
    ]
    if len(modes) > 1:
        raise InputError(f"--mode takes one mode here, not {', '.join(modes)}")
    if modes != ["forward"] and not plugin.spec.gradients:
        raise InputError(f"--mode is {modes[0]}, but only a stage of {plugin.name} has gradients")
    return modes[0]


def is_graph(timing: str, device: "torch.device") -> bool:
    in_graph = match_name("--timing", timing, ("eager", "graph")) == "graph"
    if in_graph and device.type != "cuda":
        raise InputError("--timing graph needs a GPU")
    return in_graph


def choose_jobs(text: str, device: "torch.device") -> int:
    from kcli.core.machine import affordable_jobs

    if text.strip().lower() == "auto":
        return affordable_jobs(device)
    if not text.strip().isdecimal() or int(text) < 1:
        raise InputError(f"--jobs is {text!r}, but must be auto, or a whole number from 1")
    return int(text)


def choose_modes(typed: Sequence[str] | None, plugins: Sequence["LoadedPlugin"]) -> list[str]:
    from kcli.correctness.calls import modes_of

    modes = choose("mode", typed, MODES)
    offered = {mode for plugin in plugins for stage in plugin.stages.values() for mode in modes_of(stage)}
    if plugins and (absent := [mode for mode in modes if mode not in offered]):
        raise InputError(f"--mode is {absent[0]}, but {', '.join(k.name for k in plugins)} has no gradients")
    return modes


def percentage(text: str) -> float:
    try:
        percent = parse_float(text.strip().removesuffix("%"))
    except ValueError:
        percent = -1
    if percent < 0:
        raise InputError(f"--threshold is {text!r}, but must be a percentage, such as 3%")
    if 0 < percent < 1 and "%" not in text:
        raise InputError(f"--threshold is {text!r}: write {percent:g}% or {100 * percent:g}%")
    return percent
