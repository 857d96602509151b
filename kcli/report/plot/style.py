"""How figures look. A provider keeps its colour and marker in every one, unless another there has them."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

from matplotlib.colors import to_hex, to_rgb

# Okabe and Ito's colours and Paul Tol's, which readers with colour blindness can tell apart.
_KNOWN = {
    "kcli": ("#0072b2", "o"),
    "eager": ("#7f7f7f", "s"),
    "torch.compile": ("#e69f00", "^"),
    "flashinfer": ("#009e73", "D"),
    "fa3": ("#d55e00", "X"),
    "flashmla": ("#882255", "*"),
    "kcli-triton": ("#332288", ">"),
    "kcli-invariant": ("#aa4499", "d"),
    "cudnn-unpaged": ("#56b4e9", "<"),
    "liger": ("#d55e00", "v"),
    "colossalai": ("#cc79a7", "P"),
    "sdpa-unpaged": ("#56b4e9", "<"),
    "paged-decode": ("#332288", ">"),
    "vllm-cuda": ("#882255", "p"),
    "vllm-triton": ("#999933", "h"),
    "torch.add": ("#000000", "."),
    "copy": ("#000000", "."),
    "cudnn": ("#009e73", "P"),
    "flex": ("#d55e00", "D"),
    "flex-route": ("#e69f00", "."),
    "bmm": ("#44aa99", "v"),
    "kcli-both": ("#56b4e9", "o"),
    "eager-both": ("#999933", "s"),
    "torch": ("#44aa99", "s"),
    "huggingface": ("#aa4499", "^"),
}
_FOR_OTHERS = ("#e7298a", "#7b3294", "#8c510a", "#17becf", "#66a61e", "#b2182b")
_COLOURS = [*_FOR_OTHERS, *(colour for colour, _ in _KNOWN.values())]
_TAG_COLOURS = ("#d55e00", "#009e73", "#aa4499", "#e69f00", "#000000")
_MARKERS = "osD^v<>phP"
_LEAST_DISTANCE = 0.25  # between two colours, in RGB

DASHES = ("solid", "dashed", "dashdot", "dotted")
HATCHES = ("", "////", "....", "xxxx")
"""One for each tag."""

RC: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # a $ in a name is text
    "svg.fonttype": "none",
    "svg.hashsalt": "kcli",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 9,
    "grid.color": "#e3e3e3",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
}


def look(provider: str) -> tuple[str, str]:
    """Its colour and its marker."""
    if provider in _KNOWN:
        return _KNOWN[provider]
    colour, marker, *_ = zlib.crc32(provider.encode()).to_bytes(4)
    return _FOR_OTHERS[colour % len(_FOR_OTHERS)], _MARKERS[marker % len(_MARKERS)]


def looks(providers: Sequence[str]) -> dict[str, tuple[str, str]]:
    """For one figure. One whose colour is too near another's takes the furthest that is left."""
    found: dict[str, tuple[str, str]] = {}

    def distance(colour: str) -> float:
        return min((math.dist(to_rgb(colour), to_rgb(used)) for used, _ in found.values()), default=1)

    for provider in sorted(dict.fromkeys(providers), key=lambda name: name not in _KNOWN):
        colour, marker = look(provider)
        if distance(colour) < _LEAST_DISTANCE:
            colour = max(_COLOURS, key=distance)
        free = (other for other in (marker, *_MARKERS) if other not in (used for _, used in found.values()))
        found[provider] = colour, next(free, marker)
    return found


def for_tag(colour: str, age: int, is_alone: bool) -> str:
    """An older tag is paler. With only one provider, it has a colour of its own."""
    if is_alone and age:
        others = [other for other in _TAG_COLOURS if other != colour]
        return others[(age - 1) % len(others)]
    return to_hex([1 - (1 - part) * 0.6 ** min(age, 2) for part in to_rgb(colour)])  # type: ignore[arg-type]
