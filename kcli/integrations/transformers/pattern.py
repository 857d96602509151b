"""Reading which keys a query sees from the closures that transformers composes into a mask function.

Evaluating that function instead would take a value for each pair of query and key.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

_REFUSED = {
    "chunked_overlay": "chunked attention",
    "blockwise_overlay": "blocks of tokens that all see each other, such as an image's",
    "sliding_window_bidirectional_overlay": "a sliding window that is not causal",
}


class Pattern(NamedTuple):
    causal: bool
    window: int | None = None  # counts the query
    sequence_ids: Tensor | None = None  # [B, T], where a row packs several sequences


def refuse(feature: str, error: type[Exception] = NotImplementedError) -> NoReturn:
    raise error(f'kcli does not support {feature}: use attn_implementation="eager"')


def read_pattern(mask_function: Callable[..., Any]) -> Pattern:
    causal, window, sequence_ids = False, None, None
    for name, values in _conditions(mask_function):
        if name == "causal_mask_function":
            causal = True
        elif name == "sliding_window_overlay" and window is None:
            window = values["sliding_window"]
        elif name == "packed_sequence_mask_function" and sequence_ids is None:
            sequence_ids = values["packed_sequence_mask"]
        elif name != "bidirectional_mask_function":
            refuse(_REFUSED.get(name, f"the mask function {name}"))
    return Pattern(causal, window, sequence_ids)


def _conditions(function: Callable[..., Any]) -> list[tuple[str, dict[str, Any]]]:
    """All that a visible key must meet."""
    name, values = _describe(function)
    if name == "and_masks":
        return [condition for part in values["mask_functions"] for condition in _conditions(part)]
    if name == "remap_positions_for_packed_sequence":  # which keeps the distances within a sequence
        return _conditions(values["mask_function"])
    if name == "or_masks":
        first, *overlays = values["mask_functions"]
        for overlay, captured in map(_describe, overlays):
            # A model that takes images has this overlay for plain text too, with no block in it.
            if overlay != "blockwise_overlay" or (captured["block_sequence_ids"] >= 0).any():
                refuse(_REFUSED.get(overlay, f"the mask function {overlay}"))
        return _conditions(first)
    return [(name, values)]


def _describe(function: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    """The name of the function or of its factory, and the values that it captured."""
    if function.__module__ != "transformers.masking_utils":
        refuse(f"the mask function {getattr(function, '__qualname__', function)}")
    names = function.__code__.co_freevars
    cells: Any = function.__closure__ if names else ()
    values = {name: cell.cell_contents for name, cell in zip(names, cells, strict=True)}
    return function.__code__.co_qualname.partition(".")[0], values
