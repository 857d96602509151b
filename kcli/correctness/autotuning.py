"""Running each config of a kernel under `triton.autotune`, since any may win on some GPU."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

from kcli.core.errors import root_cause
from kcli.core.spelling import describe


class ConfigChoice:
    """Inside `pinned`, every autotuned kernel takes its config of this number, and nothing is timed."""

    def __init__(self, number: int) -> None:
        self._number = number
        self.is_last = True
        self.configs: dict[str, str] = {}
        """Those taken, by their kernel's name."""

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        from triton.runtime.autotuner import Autotuner

        untuned = Autotuner.run  # given one config, it just launches

        def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            configs = tuner.configs
            if tuner.early_config_prune:
                configs = list(
                    tuner.early_config_prune(
                        configs, dict(zip(tuner.arg_names, args, strict=False)), **kwargs
                    )
                )
            self.is_last &= self._number + 1 >= len(configs)
            first = self._number % len(configs)
            for tried, config in enumerate(configs[first:] + configs[:first], start=1):
                self.configs[tuner.base_fn.__name__] = describe(config.all_kwargs())
                try:
                    with mock.patch.object(tuner, "configs", [config]):
                        return untuned(tuner, *args, **kwargs)
                except Exception as error:
                    if tried == len(configs) or not _is_passed_over(error):
                        raise

        with mock.patch.object(Autotuner, "run", run):
            yield


def _is_passed_over(error: Exception) -> bool:
    """Whether the autotuner would go on to the next config."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError

    raised_in = traceback.extract_tb(root_cause(error).__traceback__)[-1].name
    return (
        isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError)
        or "static_assert" in raised_in
    )
