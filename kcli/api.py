"""The plugin API: all that a kernel's plugin may use of the toolkit. See docs/toolkit/plugins.md."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

__all__ = [
    "DTYPES",
    "DType",
    "Doubling",
    "Grid",
    "Inputs",
    "Model",
    "Part",
    "Plugin",
    "Provider",
    "Space",
    "Stage",
    "Unsupported",
    "Wrong",
    "in_each_dtype",
    "itemsize",
    "option_name",
    "require_at_least",
    "require_one_of",
    "slice_of_wider",
    "to_torch",
    "with_changed_input",
]

CaseT = TypeVar("CaseT")
Inputs = dict[str, Any]
DType = Literal["fp16", "bf16", "fp32"]

DTYPES: Mapping[str, torch.dtype] = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}


def to_torch(dtype: str) -> torch.dtype:
    return DTYPES[dtype]


def itemsize(dtype: str) -> int:
    return DTYPES[dtype].itemsize


def option_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def require_at_least(least: int, case: object, *field_names: str) -> None:
    """For a case's `__post_init__`. A field may be an integer, a tuple of them, or None."""
    for name in field_names:
        value = getattr(case, name)
        numbers = value if isinstance(value, tuple) else (value,)
        if value is not None and min(numbers) < least:
            shown = "x".join(map(str, numbers))
            raise ValueError(f"{option_name(name)} is {shown}, but must be at least {least}")


def require_one_of(name: str, value: object, allowed: Sequence[object]) -> None:
    """For a provider that takes only some values."""
    if value not in allowed:
        raise Unsupported(f"{name} is {value}, and it takes {', '.join(map(str, allowed))}")


def slice_of_wider(tensor: Tensor, margin: int) -> Tensor:
    """Equal values, with `margin` elements of NaN, or of 0 for integers, either side of each row."""
    filler = torch.nan if tensor.is_floating_point() else 0
    wide = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 2 * margin), filler)
    return wide.narrow(-1, margin, tensor.shape[-1]).copy_(tensor)


def in_each_dtype(*cases: Any) -> list[Any]:
    """The cases with their `dtype` field set to fp16, fp32 and bf16 in turn."""
    return [replace(case, dtype=dtype) for dtype in ("fp16", "fp32", "bf16") for case in cases]


def with_changed_input(
    reference: Callable[..., Any], name: str, change: Callable[[Any], Any]
) -> Callable[..., Any]:
    """A mutant that misreads one input."""
    return lambda **inputs: reference(**inputs | {name: change(inputs[name])})


class Unsupported(Exception):
    """A provider does not take this case, or a plugin this model. The message says why."""


class Wrong(Exception):
    """A result breaks a rule. The message says which, and where."""


@dataclass(frozen=True)
class Provider:
    """One implementation. A bare function stands for `Provider(function)`."""

    run: Callable[..., Any]
    """Called with the inputs as keywords. This call is what is timed."""
    prepare: Callable[..., Inputs] | None = None
    """Untimed: turns the inputs into `run`'s keywords, by planning or by copying into another layout."""
    note: str = ""
    """Shown beside its figures: whatever a reader must know to compare them."""
    requires: str | None = None
    """A top-level module without which it is reported as missing. Import it inside the functions."""
    triton: bool = False
    """Without a GPU it is checked in the interpreter, and not timed."""
    gpu_only: bool = False
    compile: bool = False
    """Put `run` through `torch.compile`, afresh for each case."""
    floor: bool = False
    """Not an implementation, but a bound to show beside them: timed, and neither checked nor raced."""
    finish: Callable[[Any, Inputs], Any] | None = None
    """Untimed: given `run`'s result and the inputs, returns or fills the outputs in the plugin's form."""
    variant: bool = False
    """Another way to run the kernel under test's own code: checked like it and timed, but not a peer."""


ProviderLike = Provider | Callable[..., Any] | Mapping[str, Provider]
"""A mapping names one library's alternative paths. All are timed, and the fastest is its row."""


@dataclass(frozen=True)
class Part:
    """The piece of a large case that meets the float64 truth, where all of that would not fit."""

    label: str
    """Says what is checked, such as "sequences 0 and 15"."""
    inputs: Inputs
    """What the reference takes to compute this piece."""
    index: Mapping[str, Any]
    """By output name, and by input name for gradients: where the piece lies in the whole tensor."""
    reference: Callable[..., Any] | None = None
    """Replaces the stage's reference."""
    cover: Callable[[], Iterable["Part"]] | None = None
    """Pieces that hold each output's entries once, where even the case's dtype would not fit whole."""


@dataclass(frozen=True)
class Model:
    """The sizes of a transformer."""

    name: str
    hidden: int
    intermediate: int
    vocabulary: int
    heads: int
    kv_heads: int
    positions: int
    head_dim: int = 128
    dtype: str = "bf16"
    window_left: int | None = None
    """A query sees only this many keys before its own."""
    softcap: float | None = None
    sinks: bool = False
    latent_dim: int | None = None
    """Of the cache, if the model has multi-head latent attention."""
    rotary_dim: int = 0
    """Further channels of that cache."""
    qk_head_dim: int | None = None
    """Of such a model's queries and keys, when it reads a prompt. `head_dim` is then V's."""


@dataclass(frozen=True)
class Doubling:
    """first, 2·first, … for the length or the batch in a grid. A sweep stops early where memory ends."""

    first: int
    last: int = 1 << 30

    def __post_init__(self) -> None:
        if not 1 <= self.first <= self.last:
            raise ValueError(f"cannot double from {self.first} to {self.last}")

    def __iter__(self) -> Iterator[int]:
        return (self.first << step for step in range((self.last // self.first).bit_length()))


Grid = Mapping[str, Sequence[Any] | Doubling]
"""Values by the name of a case's field. It stands for all their combinations."""

Space = Mapping[type, Mapping[str, Sequence[int | str | None]]]
"""By a config's named tuple, and then by its fields' names: the values to try."""


@dataclass(frozen=True, kw_only=True)
class Stage(Generic[CaseT]):
    """One operation to check and time."""

    inputs: Callable[[CaseT, torch.device], Inputs]
    """Draws a case's arguments, in their final dtypes, from torch's seeded generator."""
    providers: Mapping[str, ProviderLike]
    """The first is the kernel under test; the others are its peers."""
    reference: Callable[..., Any] | None = None
    """Returns the outputs in plain PyTorch. It gets the inputs without the output buffers."""
    outputs: Sequence[str] = ("out",)
    """Names the returned tensors, by position, key or attribute. An input so named is written in place."""
    gradients: Sequence[str] = ()
    """The inputs that have gradients."""
    quantised: Sequence[str] = ()
    """Inputs that the truth gets in their own dtype if that is fp8, so that it can round into them."""
    incoming: Callable[[CaseT, Tensor], Tensor] | None = None
    """Alters an output's random incoming gradient before a check."""
    invariants: Callable[[Inputs, Mapping[str, Tensor]], Mapping[str, float] | None] | None = None
    """Raises `Wrong`, or returns figures to report. With it, integer outputs need not match the reference."""
    choices: Sequence[str] = ()
    """Integer outputs that only `invariants` judge. The reference gets a provider's own as keywords."""
    part: Callable[[CaseT, Inputs], Part | None] | None = None
    """Returns None where the whole truth fits."""
    mutants: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Plausible wrong versions of the reference, which `verify --audit` must catch."""
    bytes_moved: Callable[[CaseT], int] | None = None
    """The least traffic that the forward pass needs."""
    flops: Callable[[CaseT], int] | None = None
    backward_bytes_moved: Callable[[CaseT], int] | None = None
    backward_flops: Callable[[CaseT], int] | None = None

    def __post_init__(self) -> None:
        if not self.providers:
            raise ValueError("providers is empty, but must start with the kernel under test")
        if self.reference is None and (self.invariants is None or self.gradients or self.part):
            raise ValueError("reference is missing: only invariants on whole outputs can stand in for it")
        if self.choices and not (self.invariants and set(self.choices) <= set(self.outputs)):
            raise ValueError("choices must be among the outputs, and need invariants to judge them")


@dataclass(frozen=True, kw_only=True)
class Plugin(Stage[CaseT]):
    """A kernel: its main operation and its cases. An entry point in `kcli.plugins` names one of these."""

    case: type[CaseT]
    """A frozen dataclass whose fields all have defaults. Each becomes an option."""
    verify_cases: Sequence[CaseT]
    full_cases: Sequence[CaseT] = ()
    """Added by `verify --full`."""
    bench_cases: Sequence[CaseT] = ()
    """What `bench --all` runs on a GPU; the default case if empty."""
    cpu_bench_cases: Sequence[CaseT] = ()
    """What it runs without one; the first of `verify_cases` if empty."""
    stages: Mapping[str, Stage[CaseT]] = field(default_factory=dict)
    """Pieces of the operation, checked and timed on the same cases."""
    summary: str = ""
    length_axis: str | None = None
    """The field that holds a sequence's length."""
    batch_axis: str | None = None
    """The field that holds the number of sequences."""
    quadratic: bool = False
    """Whether memory grows with the square of the length."""
    for_model: Callable[[Model], Mapping[str, Any]] | None = None
    """The fields that a model sets. Raises `Unsupported` for a model that does not use this kernel."""
    sweep: Grid | None = None
    """What `sweep` runs by default. If None, lengths up to the default case's, or else `bench_cases`."""
    cpu_sweep: Grid | None = None
    """Replaces it without a GPU."""
    grids: Mapping[str, Grid] = field(default_factory=dict)
    """More sweeps, for `sweep --grid NAME`."""
    space: Space | Callable[[torch.device], Space] = field(default_factory=dict)
    """What `tune` searches. The kernel passes such configs through `kcli.kernels.configured`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.verify_cases:
            raise ValueError("verify_cases is empty, so nothing would be checked")
        grids = (self.sweep or {}, self.cpu_sweep or {}, *self.grids.values())
        for name in (self.length_axis, self.batch_axis, *(name for grid in grids for name in grid)):
            if name and name not in [field.name for field in fields(self.case)]:  # type: ignore[arg-type]
                raise ValueError(f"{name} is named as an axis, but is not a field of the case")
