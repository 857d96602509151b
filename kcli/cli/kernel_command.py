"""A command that gains options from the kernel named on its line."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from kcli.cli import options
from kcli.cli.output import notice
from kcli.core import entry_points
from kcli.core.errors import InputError
from kcli.core.spelling import BOOLEANS, format_value

if TYPE_CHECKING:
    import torch

    from kcli.core.cases import CaseField
    from kcli.core.registry import LoadedPlugin

_TYPED = "kcli.typed_fields"
# Refused as fields by every command. This must not grow, or a new option would break a working plugin.
_COMMON = (
    "--all",
    "--audit",
    "--debug",
    "--device",
    "--format",
    "--full",
    "--help",
    "--mode",
    "--provider",
    "--results",
    "--seed",
    "--tag",
)
# `sweep` has always refused these as fields. Any other option of kcli's gives way to a field of its name.
_OF_SWEEP = ("--bt", "--overwrite", "--sample-time", "--scale-dim", "--sweep-mode", "--timeout")


def case_settings(context: typer.Context) -> dict[str, Any]:
    """The case's fields that were given as options, parsed."""
    return {field.name: field.parse(text) for field, text in context.meta.get(_TYPED, [])}


def case_lists(context: typer.Context) -> dict[str, list[Any]]:
    """Likewise, where each may hold a list."""
    return {field.name: field.parse_list(text) for field, text in context.meta.get(_TYPED, [])}


def one_case(context: typer.Context, plugin: "LoadedPlugin", model: str | None) -> Any:
    from kcli.core import cases
    from kcli.core.models import apply_model, find_model

    given = case_settings(context)
    from_model, _ = apply_model(plugin, None if model is None else find_model(model), given)
    return cases.make_case(plugin.spec.case, from_model | given)


def cases_in_file(
    text: str, plugins: Sequence["LoadedPlugin"], typed: Mapping[str, Any], preset: Mapping[str, Any]
) -> list[Any]:
    from kcli.core.case_files import read_cases

    if len(plugins) != 1:
        raise InputError("--cases needs the KERNEL whose cases it holds")
    return read_cases(options.path(text, "--cases"), plugins[0].spec.case, typed, preset)


def load_plugins(
    name: str | None, providers: Sequence[str] | None = None
) -> tuple[list["LoadedPlugin"], bool]:
    """The named kernel's plugin or else all plugins, and whether any failed to load."""
    from kcli.core import registry

    _, files = entry_points.split_providers(providers)
    if files and name is None:
        raise InputError(f"--provider {files[0]} needs the KERNEL that it implements")
    with contextlib.redirect_stdout(sys.stderr):
        plugins, broken = registry.load_all() if name is None else ([registry.load(name, files)], {})
    for message in (*broken.values(), *(why for plugin in plugins for why in plugin.left_out.values())):
        notice(message)
    return plugins, bool(broken)


def turn_on(device: "torch.device") -> contextlib.AbstractContextManager[None]:
    """Says so once if it must wait."""
    from kcli.benchmark.turns import WAITING, own_turn

    return own_turn(device, functools.cache(lambda: notice(WAITING)))


def only_with(hook: str, plugins: Sequence["LoadedPlugin"]) -> list["LoadedPlugin"]:
    """Leave out the kernels whose plugins lack what an option needs. If all do, that is an error later."""
    lacking = [plugin for plugin in plugins if not getattr(plugin.spec, hook)]
    if len(lacking) == len(plugins):
        return list(plugins)
    for plugin in lacking:
        notice(f"Left out {plugin.name}: its plugin has no {hook}.")
    return [plugin for plugin in plugins if plugin not in lacking]


class KernelCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        name, device = self._peek(args)
        if name is None:
            return super().parse_args(ctx, args)
        try:
            entry_points.find_plugin(name)  # before torch is imported
            return self._parse_with_fields(ctx, args, name, device)
        except InputError:
            if ctx.resilient_parsing:  # a shell is completing the line
                return super().parse_args(ctx, args)
            raise

    def _parse_with_fields(self, ctx: Any, args: list[str], name: str, device: str | None) -> list[str]:
        from kcli.api import option_name
        from kcli.core import cases, machine, registry

        machine.find_device(device)
        with contextlib.redirect_stdout(sys.stderr):
            plugin = registry.load(name)
        fields = cases.case_fields(plugin.spec.case)
        used = {"--grid": plugin.spec.grids, "--model": plugin.spec.for_model}
        kept = {*_COMMON, *_OF_SWEEP, *(option for option, is_used in used.items() if is_used)}
        given_up = {option_name(field.name) for field in fields} - kept
        self.params = [p for p in self.params if not given_up.intersection(p.opts)]
        _refuse_collisions(self.params, plugin.name, fields)
        self.params = [*_as_parameters(fields), *self.params]
        self.help = f"{self.help}\n\n{plugin.name}: {plugin.spec.summary}".removesuffix(": ")
        rest = super().parse_args(ctx, _spell_out_flags(args, fields))
        ctx.meta[_TYPED] = [(f, text) for f in fields if (text := ctx.params.pop(_key(f), None)) is not None]
        return rest

    def _peek(self, args: Sequence[str]) -> tuple[str | None, str | None]:
        """The kernel's name and --device, which are needed before the other options are known."""
        takes_value = {opt: not getattr(p, "is_flag", False) for p in self.params for opt in p.opts}
        takes_value |= dict.fromkeys(("-h", "--help"), False)
        names, device = [], None
        for previous, arg in zip(["", *args], args, strict=False):
            if previous == "--device" or arg.startswith("--device="):
                device = arg.removeprefix("--device=")
            if arg.startswith("-") or takes_value.get(previous):
                continue
            # Whether a kernel's own option takes a value is not known yet.
            may_be_a_value = previous.startswith("--") and "=" not in previous and previous not in takes_value
            if not may_be_a_value or _is_kernel(arg):
                names.append(arg)
        return (names[0] if names else None), device


def _is_kernel(text: str) -> bool:
    return entry_points.is_file_name(text) or text.lower() in map(str.lower, entry_points.installed())


def _spell_out_flags(args: Sequence[str], fields: Sequence["CaseField"]) -> list[str]:
    """A boolean field takes --bias and --no-bias as well as --bias false."""
    from kcli.api import option_name

    switches = {option_name(field.name) for field in fields if field.type in (bool, bool | None)}
    spelt = []
    for arg, following in zip(args, [*args[1:], ""], strict=True):
        if arg in switches and following.strip().lower() not in BOOLEANS:
            spelt.append(f"{arg}=true")
        elif arg not in switches and (positive := arg.replace("--no-", "--", 1)) in switches:
            spelt.append(f"{positive}=false")
        else:
            spelt.append(arg)
    return spelt


def _refuse_collisions(params: Sequence[Any], kernel: str, fields: Sequence["CaseField"]) -> None:
    from kcli.api import option_name

    taken = {*_COMMON, *(option for p in params for option in p.opts)}
    for field in fields:
        if option_name(field.name) in taken:
            raise InputError(
                f"{kernel}'s field {field.name} collides with kcli's own {option_name(field.name)}"
            )


def _key(field: "CaseField") -> str:
    return f"case_{field.name.lower()}"


def _as_parameters(fields: Sequence["CaseField"]) -> list[Any]:
    """Typer builds options only from a function's signature, so give it one."""
    from kcli.api import option_name

    def holder() -> None: ...

    parameters = []
    for field in fields:
        default = "" if field.default is None else f"  [default: {format_value(field.default)}]"
        option = typer.Option(
            option_name(field.name), metavar=field.syntax.metavar, help=field.help + default
        )
        annotation: Any = Annotated[str | None, option]
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(_key(field), kind, default=None, annotation=annotation))
    holder.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    holder.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    scaffold = typer.Typer(add_completion=False)
    scaffold.command()(holder)
    return list(typer.main.get_command(scaffold).params)
