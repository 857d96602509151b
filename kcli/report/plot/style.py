"""How figures look. A provider has the same colour and marker in every one, on any machine."""

import colorsys
import zlib
from typing import Any

from matplotlib.colors import to_hex

# Okabe and Ito's colours and Paul Tol's, which readers with colour blindness can tell apart.
_KNOWN = {
    "kcli": ("#0072b2", "o"),
    "eager": ("#7f7f7f", "s"),
    "torch.compile": ("#e69f00", "^"),
    "flashinfer": ("#009e73", "D"),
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
_MARKERS = "osD^v<>phP"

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
    hue, lightness, marker, _ = zlib.crc32(provider.encode()).to_bytes(4)
    colour = colorsys.hls_to_rgb(hue / 256, 0.28 + lightness / 1024, 0.7)
    return to_hex(colour), _MARKERS[marker % len(_MARKERS)]
