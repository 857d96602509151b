"""The options that commands share."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from kcli.cli.output import FORMATS
from kcli.errors import InputError, match_name

if TYPE_CHECKING:
    from kcli.registry import Kernel


def _known_format(text: str) -> str:
    return match_name("format", "markdown" if text.lower() == "md" else text, FORMATS)


Format = Annotated[
    str, typer.Option("--format", metavar="|".join(FORMATS), callback=_known_format, help="How to print.")
]
Device = Annotated[str, typer.Option("--device", metavar="auto|cpu|cuda:N", help="Where to run.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", min=0, max=2**62, help="Seeds the inputs.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks.")]


def choose(kind: str, typed: Sequence[str] | None, names: Iterable[str]) -> list[str]:
    """The names in an option that may be repeated, or hold a list."""
    known = list(dict.fromkeys(names))
    return [match_name(kind, piece, known) for text in typed or () for piece in text.strip(", ").split(",")]


def choose_providers(typed: Sequence[str] | None, kernels: Sequence["Kernel"]) -> list[str]:
    stages = [stage for kernel in kernels for stage in kernel.stages.values()]
    return choose("provider", typed, (name for stage in stages for name in stage.providers))


def choose_modes(typed: Sequence[str] | None, kernels: Sequence["Kernel"]) -> list[str]:
    from kcli.correctness.calls import MODES, modes_of

    modes = choose("mode", typed, MODES)
    offered = {mode for kernel in kernels for stage in kernel.stages.values() for mode in modes_of(stage)}
    if absent := [mode for mode in modes if mode not in offered]:
        raise InputError(f"--mode is {absent[0]}, but {', '.join(k.name for k in kernels)} has no gradients")
    return modes
