"""`kcli bench --against`."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

from kcli.benchmark.against import Change, older_side, race_case
from kcli.benchmark.bench import Settings
from kcli.cli.kernel_command import turn_on
from kcli.cli.output import emit, progress
from kcli.core import cases
from kcli.core.errors import InputError
from kcli.core.registry import LoadedPlugin
from kcli.report.against import against_sections
from kcli.results.compare import NOT_COMPARED, REGRESSIONS


def bench_against(
    plugin: LoadedPlugin,
    listed: Sequence[Any],
    ref: str,
    percent: float,
    settings: Settings,
    output_format: str,
) -> int:
    changes: list[Change] = []
    try:
        with (
            # A stored winner belongs to one side's source, so both take their heuristics.
            mock.patch.dict(os.environ, KCLI_TUNED="off"),
            contextlib.redirect_stdout(sys.stderr),
            older_side(plugin, settings.provider_names[0], ref) as older,
            turn_on(settings.device),
            progress(len(listed)) as show,
        ):
            for done, case in enumerate(listed):
                show(done, cases.summarise(case))
                changes += race_case(
                    plugin, older, case, settings, percent / 100, functools.partial(show, done)
                )
    finally:  # what was found before an error or Ctrl-C is still shown
        if changes:
            sections = against_sections(changes, dataclasses.asdict(plugin.spec.case()), ref, percent)
            emit(output_format, list(map(dataclasses.asdict, changes)), sections)
    if any(change.verdict in REGRESSIONS for change in changes):
        return 1
    if gaps := [change for change in changes if change.verdict in NOT_COMPARED]:
        raise InputError(f"{len(gaps)} of {len(changes)} were not compared; in the first, {gaps[0].reason}")
    return 0
