"""Holding one run's results against the reference's answers and the plugin's invariants."""

import functools
import operator
from typing import NamedTuple

from kcli.api import Wrong
from kcli.core.compat import full_precision
from kcli.core.providers import LoadedProvider
from kcli.core.statuses import OWN_ROLES
from kcli.correctness import rough
from kcli.correctness.answers import Answers
from kcli.correctness.calls import Results
from kcli.correctness.closeness import PEER, STRICT, Deviation, measure
from kcli.correctness.runs import checked_piece


class Judgement(NamedTuple):
    deviations: dict[str, Deviation]
    max_error: float | None
    part: str | None
    figures: dict[str, float]


def judge(answers: Answers, results: Results, provider: LoadedProvider, whole: bool) -> Judgement:
    """Raises `Wrong` for what no chance explains. `whole` says that gradients came in everywhere."""
    stage, bound = answers.stage, STRICT if provider.role in OWN_ROLES else PEER
    if missing := [name for name in stage.choices if name not in results]:
        raise Wrong(f"{missing[0]} is missing")
    unchecked = [name for name in results if name not in answers.truth and not stage.invariants]
    if unchecked and provider.role in OWN_ROLES:
        raise Wrong(f"nothing checks its {unchecked[0]}, which the reference does not return")
    pieces = {
        name: checked_piece(answers, name, results) for name in answers.truth if name not in stage.choices
    }

    yardsticks, truths, figures = answers.yardstick, answers.truth, None
    chosen = {name: results[name] for name in stage.choices}
    if chosen:  # they are judged first, since the reference trusts them
        figures = _figures(answers, results)
        yardsticks, truths = answers.given(chosen)
    compared = [name for name in pieces if truths[name].is_floating_point() or not stage.invariants]
    # The truth's gradients are those of the part's incoming one, and the whole yardstick's of the whole one.
    exactly = [] if whole else compared
    roughly = compared if answers.part and whole == answers.backward else []

    errors = {name: measure(name, pieces[name], truths[name], yardsticks[name], bound) for name in exactly}
    for name in exactly:
        if name in answers.index and name not in stage.outputs:
            outside = results[name].bool()
            outside[answers.index[name]] = False
            if outside.any():
                raise Wrong(f"{name} is not zero where no gradient came in")
    deviations: dict[str, Deviation] = {**errors}
    part = answers.part.label if answers.part else None
    whole_yardstick = answers.whole_yardstick(results, chosen) if roughly else []
    for name in roughly:
        allowed = rough.allowance(truths[name], yardsticks[name], results[name].dtype, bound)
        own = [piece for piece in whole_yardstick if piece.name == name and piece.value.numel()]
        found = [rough.distances(name, p.label, results[name][p.index], p.value, allowed) for p in own]
        if found:
            deviations[f"all of {name}"] = functools.reduce(operator.add, found)
        else:
            rough.scan(name, results[name], truths[name])
    if roughly and not whole_yardstick:
        part = f"{part}, and the rest only for NaN, since the reference does not fit in memory"
    max_error = max((each.max_error for each in errors.values()), default=None)
    return Judgement(deviations, max_error, part, _figures(answers, results) if figures is None else figures)


def _figures(answers: Answers, results: Results) -> dict[str, float]:
    with full_precision():
        figures = answers.stage.invariants(answers.inputs, results) if answers.stage.invariants else None
    return {name: float(value) for name, value in (figures or {}).items()}
