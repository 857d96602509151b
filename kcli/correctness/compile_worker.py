"""The process that compiles launches for an H100, without one, through Triton's private parts.

It stops once layouts and shared memory are settled. The stages after that take twenty times as long, and
what they refuse, such as bad inline assembly, does not run in the interpreter either.
"""

import functools
import os
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from kcli.core.errors import one_line, root_cause

_CAPABILITY = 90
_SHARED_BYTES = 227 << 10


class Refusal(NamedTuple):
    kind: Literal["refused", "too large", "unsent"]
    """An autotuner passes over what is too large. What is unsent could not be brought to the compiler."""
    reason: str


def decorated(
    decorator: str, options: Mapping[str, Any], function: Any, file: str, names: Mapping[str, Any]
) -> Any:
    """Triton reads the source. Pickling dropped its file's name, and the globals in its annotations."""
    import triton

    function.__code__ = function.__code__.replace(co_filename=file)
    function.__globals__.update(names)
    return getattr(triton, decorator)(function, **options)


def pointer(dtype: str, address: int) -> SimpleNamespace:
    """Triton goes by a dtype's name, which saves importing torch."""
    return SimpleNamespace(dtype=dtype, data_ptr=lambda: address)


def serve(*script_folders: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the compiler prints is no answer
    compile_for(_CAPABILITY)
    leave_out_machine_code()
    sys.path[:0] = script_folders  # a kernel may name modules beside its file
    with suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_compile(*pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


def compile_for(capability: int) -> None:
    """Stand in for the driver of such a GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )


def leave_out_machine_code() -> None:
    import triton
    from triton._C.libtriton import ir, nvidia, passes
    from triton.backends.nvidia.compiler import CUDABackend, get_ptx_version_from_options

    def allocate(backend: Any, module: Any, metadata: dict[str, Any], options: Any, capability: int) -> str:
        manager, version = ir.pass_manager(module.context), get_ptx_version_from_options(options, capability)
        passes.convert.add_scf_to_cf(manager)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
        manager.run(module, "allocate")
        metadata.update(name=module.get_entry_func_name(), shared=module.get_int_attr("ttg.shared"))
        return ""

    CUDABackend.make_llir = allocate
    CUDABackend.make_ptx = lambda *_: ""
    CUDABackend.make_cubin = lambda *_: b""
    # A GPU must never find these kernels in its cache.
    triton.knobs.cache.dir = str(Path(triton.knobs.cache.dir, "without-machine-code"))
    triton.knobs.cache.manager_class = None


def compiler_message(error: Exception) -> str:
    cause = root_cause(error)  # Triton's own errors begin with the source, and end with the message
    return " ".join((getattr(cause, "error_message", None) or one_line(cause)).split())


_load_kernel = functools.cache(pickle.loads)


def _compile(name: str, kernel: bytes, arguments: bytes) -> Refusal | None:
    try:
        function, (args, kwargs) = _load_kernel(kernel), pickle.loads(arguments)
    except Exception as error:
        return Refusal("unsent", f"{name}: {one_line(error)}")
    failure = f"{name} does not compile for sm_{_CAPABILITY}"
    try:
        shared = function.run(*args, grid=(1,), warmup=True, **kwargs).metadata.shared
    except Exception as error:
        return Refusal("refused", f"{failure}: {compiler_message(error)}")
    if shared > _SHARED_BYTES:
        return Refusal(
            "too large", f"{failure}: it needs {shared:,} bytes of shared memory, of {_SHARED_BYTES:,}"
        )
    return None
