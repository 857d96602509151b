"""The `merge-states` plugin."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from kcli import references
from kcli.api import (
    Inputs,
    Plugin,
    Provider,
    Space,
    Unsupported,
    in_each_dtype,
    require_at_least,
    with_changed_input,
)
from kcli.kernels import merge_states
from kcli.kernels.merge.config import StatesConfig
from kcli.plugins.common import WARPS
from kcli.plugins.merge import peers
from kcli.plugins.merge.case import State, for_model
from kcli.plugins.merge.inputs import draw_states, laid_out
from kcli.plugins.merge.suites import SWEEP


@dataclass(frozen=True)
class Case(State):
    states: Annotated[int, "States to merge."] = 4
    base2: Annotated[bool, "The LSEs are in base 2."] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "states")


def _inputs(case: Case, device: torch.device) -> Inputs:
    outputs, lses = draw_states(case.states, case, device)
    return laid_out({"outputs": outputs, "lses": lses}, case.layout) | {"base2": case.base2}


def _log_base(base2: bool) -> float:
    return math.log(2) if base2 else 1.0


def _prepare_flashinfer(outputs: Tensor, lses: Tensor, base2: bool) -> Inputs:
    peers.require_flashinfer_state(outputs)
    if outputs.isnan().any():
        raise Unsupported("it multiplies an empty state's NaN by 0")
    return {"v": outputs.transpose(0, 1).contiguous(), "s": peers.as_flashinfer_lse(lses, _log_base(base2))}


def _flashinfer(v: Tensor, s: Tensor) -> Any:
    import flashinfer

    return flashinfer.merge_states(v, s)


def _finish_flashinfer(state: tuple[Tensor, Tensor], inputs: Inputs) -> tuple[Tensor, Tensor]:
    return state[0], state[1].T * (math.log(2) / _log_base(inputs["base2"]))


_SPACE: Space = {
    StatesConfig: {
        "block_tokens": (1, 2, 4, 8, 16, 32),
        "block_heads": (1, 2, 4, 8),
        "num_warps": WARPS,
        "block_states": (1, 2, 4, 8, 16, 32),
    }
}

plugin = Plugin(
    summary="merging any number of attention states",
    case=Case,
    inputs=_inputs,
    outputs=("out", "lse"),
    reference=references.merge_states,
    providers={
        "kcli": Provider(merge_states, triton=True),
        "eager": references.merge_states,
        "torch.compile": Provider(references.merge_states, compile=True),
        "flashinfer": Provider(
            _flashinfer,
            _prepare_flashinfer,
            note="on a copy in its own layout and base, whose making is not timed",
            requires="flashinfer",
            gpu_only=True,
            finish=_finish_flashinfer,
        ),
    },
    mutants={
        "dropped last state": with_changed_input(
            references.merge_states, "lses", lambda lses: torch.cat([lses[:-1], lses[-1:] - math.inf])
        ),
        "another state's LSE": with_changed_input(
            references.merge_states, "lses", lambda lses: lses.roll(1, dims=0)
        ),
        "+inf taken as large": with_changed_input(
            references.merge_states, "lses", lambda lses: lses.clamp_max(1e30)
        ),
        "empty state multiplied by 0": with_changed_input(
            references.merge_states, "lses", lambda lses: lses.nan_to_num(0, -1e30, -1e30)
        ),
        "base 2 ignored": with_changed_input(references.merge_states, "base2", lambda base2: False),
    },
    bytes_moved=lambda case: (case.states + 1) * case.tokens * case.token_bytes,
    verify_cases=[
        *in_each_dtype(
            Case(1, 1, 1, states=1),
            Case(300, 2, 64, states=3),
            Case(2, 2, 64, pattern="peaked", states=300),
            Case(9, 5, 96, empty="garbage", layout="transposed", states=3, base2=True),
            Case(2, 3, 300, empty="garbage", pattern="peaked", layout="sliced", states=70),
        ),
        Case(),
    ],
    full_cases=in_each_dtype(
        *(Case(613, 12, 80, empty="garbage", states=states) for states in (2, 5, 8, 17)),
        Case(1, 32, pattern="peaked", states=1000, base2=True),
    ),
    bench_cases=[Case(), Case(64, states=8), Case(1, states=64)],
    cpu_bench_cases=[Case(64)],
    length_axis="tokens",
    for_model=for_model,
    sweep=SWEEP,
    cpu_sweep={"tokens": [16, 64, 256]},
    space=_SPACE,
)
