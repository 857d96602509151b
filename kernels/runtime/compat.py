"""Every use of a private part of torch or Triton, and every difference between their versions."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia.compiler import CUDAOptions
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime import jit

Constants = TypeVar("Constants", bound=tuple[Any, ...])

_knobs = triton.knobs.runtime
INTERPRETING: bool = _knobs.interpret

# Triton 3.9 warns unless this is stated, since its default is about to change.
FUSED_MULTIPLY_ADD = {"enable_fp_fusion": True}
NO_FUSED_MULTIPLY_ADD = {"enable_fp_fusion": False}

# From Triton 3.9, LLVM keeps more values in registers unless it is asked not to.
FEW_REGISTERS = {"sched4reg": True} if hasattr(CUDAOptions, "sched4reg") else {}

# Gluon renamed these after Triton 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)


def why_interpreter_fails() -> str | None:
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        return (
            f"the interpreter of Triton {triton.__version__} fails under numpy {np.__version__}: "
            "run pip install 'numpy<2.4', or use Triton 3.7 or newer"
        )
    return None


def as_constants(fields: Constants) -> Constants:
    """A named tuple as a kernel's argument. The compiler needs constexpr fields, the interpreter ints."""
    kind: Any = type(fields)
    constants: Constants = _portable(kind)(*fields) if INTERPRETING else kind(*map(tl.constexpr, fields))
    return constants


_serialise = jit.serialize_specialization_data


def _serialise_with_tuples(name: str, signature: Any, constants: dict[Any, Any], *rest: Any) -> Any:
    """Triton gives compile hooks a kernel's constants as JSON, and fails on those of `as_constants`."""
    plain = {
        key: [getattr(field, "value", field) for field in value] if isinstance(value, tuple) else value
        for key, value in constants.items()
    }
    return _serialise(name, signature, plain, *rest)


jit.serialize_specialization_data = _serialise_with_tuples  # vLLM sets such a hook once it has warmed up


@functools.cache
def _portable(kind: Any) -> type:
    """A subclass that takes the compiler's form when a process that compiles unpickles it."""
    return type(kind.__name__, (kind,), {"__reduce__": lambda self: (as_constants, (kind(*self),))})


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """A scalar comparison that may be broadcast. Triton 3.9's interpreter gives it its operands' type."""
    return tl.full([], True, tl.int1) & condition


@triton.jit
def zero_unless(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    """From Triton 3.8, `tl.where` forgets x's divisibility, and loads that x masks are not vectorised."""
    return condition.to(tl.int32) * x


def has_launch_hooks(kernel: triton.JITFunction) -> bool:
    """Whether a profiler such as Proton listens. A hook is a chain of functions, one function or None."""
    enter, leave = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave) or kernel.pre_run_hooks)


def direct_launcher(
    compiled: Any, grid: tuple[int, ...], other_arguments: Sequence[Any]
) -> Callable[[Sequence[Any]], None]:
    """Launches a compiled kernel without Triton's dispatch or hooks. Tensors are given as addresses."""
    driver = triton.runtime.driver.active
    current_stream = functools.partial(driver.get_current_stream, driver.get_current_device())
    no_hooks = None, None, None  # the launch's metadata, the enter hook and the exit hook
    run, fixed = compiled.run, (compiled.function, compiled.packed_metadata, *no_hooks)
    if any(isinstance(value, TensorDescriptor) for value in other_arguments):
        run, other_arguments = _with_encoded_descriptors(compiled, other_arguments)
    # Triton's launcher unpacks plain tuples faster than named ones.
    others = tuple(tuple(value) if isinstance(value, tuple) else value for value in other_arguments)
    x, y, z = grid

    def launch(first: Sequence[Any]) -> None:
        run(x, y, z, current_stream(), *fixed, *first, *others)

    return launch


def _with_encoded_descriptors(compiled: Any, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Triton's launcher encodes each TMA descriptor at every launch, which takes microseconds."""
    run, layouts = copy.copy(compiled.run), iter(compiled.metadata.tensordesc_meta)
    run.launch = inspect.getclosurevars(run.launch).nonlocals["launcher"]
    unused = (None,) * (make_tensordesc_arg.__code__.co_argcount - 2)  # one more from Triton 3.8
    encoded: list[Any] = []
    for value in arguments:
        is_descriptor = isinstance(value, TensorDescriptor)
        encoded += make_tensordesc_arg(value, next(layouts), *unused) if is_descriptor else [value]
    return run, encoded


def all_gather(gathered: Tensor, own: Tensor, group: "dist.ProcessGroup | None") -> None:
    """Newer versions of torch deprecate the older name."""
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(gathered, own, group=group)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Without making the host wait, so also in a graph."""
    torch._assert_async(condition, message)


def flatten(nested: object) -> list[Any]:
    return tree_leaves(nested)


def is_traced(value: object) -> bool:
    """Whether it is a tensor that `torch.compile` traces through an operation."""
    return isinstance(value, FunctionalTensor)


def may_need_gradient(arguments: Sequence[Any]) -> bool:
    """In backward or in forward mode. It is quick enough for every eager call."""
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        return True
    return forward_ad._current_level >= 0


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def count_views(base: Tensor) -> int:
    """An upper bound: whatever else holds the tensor counts too."""
    return int(base._use_count()) - 1  # type: ignore[attr-defined]


def is_restricted_view(view: Tensor) -> bool:
    """Whether autograd refuses it once its base changes, as it does views from `unbind` or no_grad."""
    return _get_creation_meta(view) != CreationMeta.DEFAULT


def unrestrict_view(view: Tensor) -> None:
    """Make autograd treat it as if indexing had made it."""
    _set_creation_meta(view, CreationMeta.DEFAULT)
    if view.output_nr:  # only a node's first output can follow its base; this gives it a node of its own
        with _unsafe_preserve_version_counter(view):
            view.copy_(view)
