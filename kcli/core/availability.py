"""Which providers can run here, and why the others cannot."""

from collections.abc import Sequence

import torch

from kcli.core import machine, registry
from kcli.core.providers import Failure, LoadedProvider
from kcli.core.registry import LoadedPlugin


def list_providers(
    plugins: Sequence[LoadedPlugin], broken: dict[str, str], device: torch.device
) -> list[tuple[str, str, str, str]]:
    """Each one's kernel, name, status and note. `broken` holds the errors of plugins that did not load."""
    entries = []
    for plugin in plugins:
        first_paths: dict[str, LoadedProvider] = {}
        for provider in plugin.providers():
            first_paths.setdefault(provider.name, provider)
        for provider in first_paths.values():
            status, note = "available", provider.spec.note
            try:
                provider.require_available(device)
                if provider.spec.triton and machine.interpreting():
                    status, note = "interpreter", "checked here, but timed only on a GPU"
            except Failure as failure:
                status, note = "unavailable", failure.reason
            entries.append((plugin.name, provider.name, status, note))
        entries += [(plugin.name, name, "broken", why) for name, why in plugin.left_out.items()]
    entries += [(name, "", "broken", why) for name, why in (broken | registry.stray_providers()).items()]
    return entries
