"""A stage's providers, ready to call, and the statuses that stop one from being called or trusted."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from kcli.api import Inputs, Provider, Stage, Unsupported, Wrong
from kcli.core import interpreter
from kcli.core.errors import one_line
from kcli.core.machine import interpreting, is_out_of_memory
from kcli.core.statuses import Role, Status

log = logging.getLogger(__name__)


class Failure(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class DeviceLost(Exception):
    """After a fault such as an illegal memory access, CUDA refuses all further work in the process."""


@dataclass(frozen=True)
class LoadedProvider:
    """A `Provider`, or one of its paths, with the name and role that it has in a stage."""

    name: str
    spec: Provider
    role: Role
    path: str | None = None

    @property
    def label(self) -> str:
        return "/".join(filter(None, (self.name, self.path)))

    @functools.cached_property
    def _run(self) -> Callable[..., Any]:
        if self.spec.compile:
            return torch.compile(self.spec.run, dynamic=False, fullgraph=True)
        return self.spec.run

    def bind(self, inputs: Inputs) -> Callable[[], Any]:
        prepare = self.spec.prepare
        return functools.partial(self._run, **(prepare(**inputs) if prepare else inputs))

    def finished(self, returned: Any, inputs: Inputs) -> Any:
        """What a call returned, in the plugin's form."""
        return self.spec.finish(returned, inputs) if self.spec.finish else returned

    def require_available(self, device: torch.device) -> None:
        module = self.spec.requires
        if module and importlib.util.find_spec(module) is None:
            raise Failure("missing", f"{module} is not installed")
        if self.spec.gpu_only and (device.type != "cuda" or interpreting()):
            raise Failure("skipped", "needs a GPU")


def load_providers(stage: Stage[Any], names: Sequence[str] = ()) -> list[LoadedProvider]:
    """The stage's providers with these names, or all of them. Each path of a provider is an entry."""
    found = []
    for position, (name, entry) in enumerate(stage.providers.items()):
        if names and name not in names:
            continue
        paths = entry.items() if isinstance(entry, Mapping) else [(None, entry)]
        for path, given in paths:
            spec = given if isinstance(given, Provider) else Provider(given)
            other: Role = "variant" if spec.variant else "peer"
            role: Role = "floor" if spec.floor else other if position else "kernel"
            found.append(LoadedProvider(name, spec, role, path))
    return found


def forget_compiled(providers: Sequence[LoadedProvider]) -> None:
    """Left alone, torch.compile meets new shapes by turning dynamic, and at last eager."""
    if any(provider.spec.compile for provider in providers):
        torch.compiler.reset()


@contextmanager
def as_failure(device: torch.device) -> Iterator[None]:
    """Turn whatever a provider raises into a `Failure`."""
    try:
        yield
    except (Failure, DeviceLost):
        raise
    except Unsupported as error:
        raise Failure("unsupported", str(error)) from None
    except Wrong as error:
        raise Failure("wrong", str(error)) from None
    except (Exception, SystemExit) as error:
        log.debug("a provider raised", exc_info=True)
        if device.type == "cuda":
            try:
                torch.cuda.synchronize(device)
            except RuntimeError:
                raise DeviceLost(f"the GPU takes no more work after {one_line(error)}") from error
        if is_out_of_memory(error):
            raise Failure("oom", "ran out of memory") from None
        raise Failure("crashed", one_line(error)) from None


def without_interpreter(provider: LoadedProvider, reason: str) -> AbstractContextManager[object]:
    """Skip a provider that would run in the interpreter, whether or not it says that it uses Triton."""
    if not interpreting():
        return nullcontext()
    if provider.spec.triton:
        raise Failure("skipped", reason)
    return interpreter.failing(Failure("skipped", reason))
