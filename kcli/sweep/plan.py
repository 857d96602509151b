"""From what was asked for to the cases of a sweep."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kcli.api import Doubling, Grid, Model, Plugin, option_name
from kcli.benchmark.bench import standard_cases
from kcli.core.errors import InputError, match_name
from kcli.core.models import DEFAULT_MODEL, MODELS, apply_model, why_not_for
from kcli.core.registry import LoadedPlugin
from kcli.core.spelling import format_value

MAX_CASES = 100_000
DEFAULT_TOTAL_TOKENS = 2048
_FIRST_LENGTH = 128
_LAST_BATCH = 256

Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Request:
    typed: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    """The values given for the case's fields."""
    grid: str | None = None
    sweep_mode: str | None = None
    models: Sequence[Model] = ()
    scale_dim: str | None = None
    total_tokens: int | None = None
    listed: Sequence[Any] = ()
    """Cases from a file, which replace any grid."""


@dataclasses.dataclass(frozen=True)
class Series:
    """Cases that differ along one axis."""

    cases: Sequence[Any]
    labels: Mapping[str, Any]
    """Stored in each row's `extra`, so that plots need no plugin."""
    grows: bool = False
    """Each case is larger than the last, and the series ends where memory does."""


@dataclasses.dataclass(frozen=True)
class _Walk:
    """What is swept for each model, and each combination of the `others`."""

    steps: Callable[[Model | None, Fields], list[Fields]]
    others: Grid
    labels: Mapping[str, Any]
    grows: bool = False


def plan(
    plugin: LoadedPlugin, request: Request, device: torch.device, notice: Callable[[str], None]
) -> list[Series]:
    models: Sequence[Model | None] = request.models or [None]
    names_a_mode = bool(request.sweep_mode or request.scale_dim or request.total_tokens)
    if request.grid and names_a_mode:
        raise InputError("--grid names its own cases, so it takes no --sweep-mode, --scale-dim or --bt")
    if request.listed and (request.grid or names_a_mode or request.models):
        raise InputError("--cases names its own cases, so it takes no --all, --grid, --model or sweep mode")
    taken = [model for model in MODELS.values() if not why_not_for(plugin, model)] or [DEFAULT_MODEL]
    if request.sweep_mode == "model_config":
        models = request.models or taken
        walk = _across_models(plugin, request)
    elif names_a_mode or (request.models and not request.grid):
        if plugin.spec.for_model:
            models = request.models or [DEFAULT_MODEL if DEFAULT_MODEL in taken else taken[0]]
        walk = _along_tokens(plugin, request)
    else:
        walk = _over_a_grid(plugin, request, device)

    others = {name: list(values) for name, values in walk.others.items()}
    first = {name: values[0] for name, values in others.items()}
    count = math.prod(map(len, others.values())) * sum(len(walk.steps(model, first)) for model in models)
    if count > MAX_CASES:
        raise InputError(f"this grid has {count:,} cases, but a sweep takes at most {MAX_CASES:,}")
    try:
        return _valid_series(plugin, request, models, others, walk, notice)
    except InputError:
        if request.grid or request.models or request.listed or names_a_mode or not request.typed:
            raise
    # The typed values, such as a file of inputs, rule out the default sweep. They may still make a case.
    walk = _over_values({**request.typed}, plugin.spec)
    return _valid_series(plugin, request, models, walk.others, walk, notice)


def _valid_series(
    plugin: LoadedPlugin,
    request: Request,
    models: Sequence[Model | None],
    others: Grid,
    walk: _Walk,
    notice: Callable[[str], None],
) -> list[Series]:
    """Combinations that the case refuses are left out. A value or a model that none can take is an error."""
    found, refusals, labels = [], [], dict(walk.labels)
    units = {plugin.spec.length_axis: "tokens", plugin.spec.batch_axis: "sequences"}
    if (axis := labels.get("axis", "")) in units:
        labels["axis_label"] = f"{axis} ({units[axis]})" if axis != units[axis] else axis
    for model in models:
        from_model, model_labels = apply_model(plugin, model, request.typed)
        for values in itertools.product(*others.values()):
            fixed, cases = dict(zip(others, values, strict=True)), []
            for step in walk.steps(model, fixed):
                try:
                    cases.append(plugin.spec.case(**step | from_model | fixed))
                except ValueError as error:
                    cause = f"with {model.name}, {error}" if model else str(error)
                    refusals.append((step | fixed, model_labels, cause))
            if cases:
                found.append(Series(cases, {**labels, **model_labels}, walk.grows))
    used_models = {series.labels.get("model") for series in found}
    used = {
        name: {getattr(case, name) for series in found for case in series.cases} for name in request.typed
    }
    for fields, model_labels, cause in refusals:
        if model_labels.get("model") not in used_models or any(fields[n] not in used[n] for n in used):
            raise InputError(cause)
    if refusals:
        notice(f"{plugin.name}: left out {len(refusals):,} invalid case(s); in the first, {refusals[0][2]}")
    return found


def _over_a_grid(plugin: LoadedPlugin, request: Request, device: torch.device) -> _Walk:
    spec = plugin.spec
    default = (device.type == "cpu" and spec.cpu_sweep) or spec.sweep or _lengths_up_to_default(spec)
    grids: dict[str, Grid | None] = {"default": default, "standard": None, **spec.grids}
    if request.grid:
        named = grids[match_name("grid", request.grid, grids)]
    else:
        named = {} if any(len(values) > 1 for values in request.typed.values()) else default
    if named is None or request.listed:
        listed = [dataclasses.asdict(case) for case in request.listed or standard_cases(plugin, device)]
        return _Walk(lambda model, fixed: listed, request.typed, {})
    return _over_values({**named, **request.typed}, spec)


def _over_values(grid: dict[str, Sequence[Any] | Doubling], spec: Plugin[Any]) -> _Walk:
    def prominence(name: str) -> tuple[Any, ...]:
        values = list(grid[name])
        is_numeric = all(type(value) in (int, float) for value in values)
        is_doubling, is_length = isinstance(grid[name], Doubling), name == spec.length_axis
        return len(values) > 1, is_doubling, is_length, is_numeric, len(values)

    axis = max(grid, key=prominence)
    values = grid.pop(axis)
    labels = {"axis": axis, "sweep_mode": "token_length" if axis == spec.length_axis else "grid"}
    return _Walk(lambda model, fixed: [{axis: v} for v in values], grid, labels, isinstance(values, Doubling))


def _lengths_up_to_default(spec: Plugin[Any]) -> Grid | None:
    if not spec.length_axis:
        return None
    length = getattr(spec.case(), spec.length_axis)
    return {spec.length_axis: Doubling(max(1, length // 16), length)}


def _along_tokens(plugin: LoadedPlugin, request: Request) -> _Walk:
    length_axis, batch_axis = _length_axis(plugin), plugin.spec.batch_axis
    scale_dim, default = request.scale_dim or "T", plugin.spec.case()
    if scale_dim == "B" and not batch_axis:
        raise InputError(f"--scale-dim is B, but {plugin.name} has no batch")
    scaled = [
        axis for letter, axis in (("B", batch_axis), ("T", length_axis)) if axis and letter in scale_dim
    ]
    typed = dict(request.typed)
    labels: Fields = {"sweep_mode": "token_length", "axis": scaled[0]}
    if len(scaled) > 1:
        labels |= {"axis": "total_tokens", "axis_fields": scaled, "axis_label": "total tokens"}
    if all(axis in typed for axis in scaled):
        if request.total_tokens:
            raise InputError(f"--bt bounds a doubling, but {option_name(scaled[0])} leaves nothing to double")
        values = typed.pop(scaled[0])
        return _Walk(lambda model, fixed: [{scaled[0]: value} for value in values], typed, labels)

    def steps(model: Model | None, fixed: Fields) -> list[Fields]:
        positions = (model or DEFAULT_MODEL).positions
        kept = {
            axis: fixed.get(axis, getattr(default, axis))
            for axis in (batch_axis, length_axis)
            if axis and (axis in fixed or axis not in scaled)
        }
        unit = max(1, math.prod(kept.values()))
        if length_axis in kept:
            first, last = unit, unit * _LAST_BATCH
        else:
            stops_at_positions = scale_dim == "T" or batch_axis in kept
            first = unit * min(_FIRST_LENGTH, positions)
            last = unit * positions * (1 if stops_at_positions else _LAST_BATCH)
        if request.total_tokens:
            if request.total_tokens < first:
                raise InputError(f"--bt is {request.total_tokens}, but the first case has {first} tokens")
            last = min(last, request.total_tokens)
        return [_split(plugin.spec, total, positions, kept) for total in Doubling(first, last)]

    return _Walk(steps, typed, labels, grows=True)


def _across_models(plugin: LoadedPlugin, request: Request) -> _Walk:
    if request.scale_dim:
        raise InputError("--scale-dim belongs to --sweep-mode token_length")
    axes = [axis for axis in (plugin.spec.batch_axis, _length_axis(plugin)) if axis]
    if request.total_tokens and all(axis in request.typed for axis in axes):
        given = " and ".join(f"{option_name(a)} {format_value(request.typed[a][0])}" for a in axes)
        raise InputError(f"--bt cannot go with {given}, which already set the total tokens")
    # One shape for all, so that the bars compare.
    positions = min(model.positions for model in request.models or MODELS.values())
    total = request.total_tokens or DEFAULT_TOTAL_TOKENS
    return _Walk(
        lambda model, fixed: [_split(plugin.spec, total, positions, fixed)],
        request.typed,
        {"sweep_mode": "model_config", "axis": "model"},
    )


def _split(spec: Plugin[Any], total: int, positions: int, fixed: Fields) -> Fields:
    """About `total` tokens, in sequences as long as the model and the fixed fields allow."""
    length_axis, batch_axis = spec.length_axis, spec.batch_axis
    assert length_axis
    if not batch_axis:
        return {length_axis: total}
    if batch_axis in fixed:
        return {length_axis: max(1, total // max(1, fixed[batch_axis]))}
    if length_axis in fixed:
        return {batch_axis: max(1, total // max(1, fixed[length_axis]))}
    batch = math.ceil(total / positions)
    return {length_axis: total // batch, batch_axis: batch}


def _length_axis(plugin: LoadedPlugin) -> str:
    if not plugin.spec.length_axis:
        raise InputError(f"{plugin.name}'s plugin has no length_axis, so sweep it with lists of values")
    return plugin.spec.length_axis
