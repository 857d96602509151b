"""Keeping the tensors of a failed check."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from kcli.core.errors import InputError
from kcli.core.files import file_name, replacing
from kcli.correctness.tensors import tensors_in
from kcli.correctness.trial import Trial


def save_failure(folder: Path, name: str, trial: Trial, facts: dict[str, Any]) -> Path:
    """Only tensors and plain values, so that `torch.load` takes the file as it is."""
    answers, results = trial.last_run
    plain = {k: v for k, v in answers.inputs.items() if isinstance(v, bool | int | float | str | None)}
    content = facts | {
        "inputs": plain | tensors_in(answers.inputs),
        "incoming": answers.incoming,
        "results": results,
        "truth": answers.truth,
        "yardstick": answers.yardstick,
        "part": answers.part and answers.part.label,
        "index": {key: _plain_index(index) for key, index in answers.index.items()},
    }
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:8]
    path = folder / f"{file_name(name, digest)}.pt"
    try:
        with replacing(path) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot write {str(path)!r}: {error}") from error
    return path


def _plain_index(index: Any) -> Any:
    """`torch.load` refuses a slice, so one becomes its text."""
    if isinstance(index, tuple | list):
        return type(index)(map(_plain_index, index))
    return index if isinstance(index, torch.Tensor | int | None) else repr(index)
