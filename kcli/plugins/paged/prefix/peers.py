"""Other ways to decode behind a shared prefix."""

import dataclasses

from kcli.api import Provider
from kcli.plugins.paged import fa3_paths, flashinfer_paths


def unaware(provider: Provider) -> Provider:
    """A plain decoder, which reads the prefix once for each sequence."""
    prepare = provider.prepare or dict
    return dataclasses.replace(provider, prepare=lambda prefix_len, **given: prepare(**given))


def _with_unaware(cascades: dict[str, Provider], decoders: dict[str, Provider]) -> dict[str, Provider]:
    return cascades | {path: unaware(provider) for path, provider in decoders.items()}


FLASHINFER = _with_unaware(flashinfer_paths.CASCADES, flashinfer_paths.DECODERS)
FA3 = _with_unaware(fa3_paths.CASCADES, fa3_paths.DECODERS)
