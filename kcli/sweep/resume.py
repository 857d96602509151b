"""Which of a sweep's races the store already holds."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from kcli.benchmark.bench import Settings
from kcli.benchmark.environment import library_versions
from kcli.core.fingerprint import input_files
from kcli.core.providers import Failure, LoadedProvider
from kcli.core.statuses import OWN_ROLES
from kcli.results.schema import Row, to_rows
from kcli.results.selection import newest, with_labels
from kcli.results.store import read_results
from kcli.sweep.messages import Ready


class Finished:
    def __init__(self, folder: Path, kernel: str, settings: Settings, ready: Ready) -> None:
        self._device = settings.device
        stored = read_results(folder).filter(
            pl.col("tag").eq_missing(settings.tag),
            kernel=kernel,
            device=ready.device,
            timing_method=ready.timing_method,
        )
        # Only the newest counts, since that is what readers show. So undoing an edit is a change too.
        current = newest(with_labels(stored)).filter(code=ready.code, seed=settings.seed)
        self._rows = {
            (_key(row.params), row.extra.get("model"), row.stage, row.mode, row.provider): row
            for row in to_rows(current)
            if row.extra.get("tuned") == ready.tuned
        }

    def rows(
        self, case: Any, model: str | None, stage: str | None, mode: str, providers: Sequence[LoadedProvider]
    ) -> list[Row] | None:
        """None unless all providers have a valid row: they are timed together or not at all."""
        race, found = (_key(dataclasses.asdict(case)), model, stage, mode), []
        for name in dict.fromkeys(provider.name for provider in providers):
            row = self._rows.get((*race, name))
            if not row or not any(self._is_valid(row, p) for p in providers if p.name == name):
                return None
            found.append(row)
        return found

    def _is_valid(self, row: Row, provider: LoadedProvider) -> bool:
        """A crash, a hang or the kernel's own lack of memory may have been the machine's fault."""
        if row.status in ("crashed", "timeout") or (row.status == "oom" and row.role in OWN_ROLES):
            return False
        if row.extra.get("input_files", {}) != input_files(row.params):
            return False
        if row.status == "missing":
            try:
                provider.require_available(self._device)
            except Failure as failure:
                return failure.status == "missing"
            return False
        return row.versions == library_versions(provider.spec.requires)


def _key(params: Mapping[str, Any]) -> str:
    return json.dumps(params, sort_keys=True)
