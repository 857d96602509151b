"""A model's sizes from its config.json. transformers reads it, since each family has its own names."""

import collections
import dataclasses
import importlib.util
import inspect
import json
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

from kcli.api import Model
from kcli.core.spelling import short_dtype

log = logging.getLogger(__name__)

# Settings by which the usual fields no longer describe the attention.
_OTHER_ATTENTION = re.compile(
    r"index(er)?_.*|swa_.*|.*heads_per_layer|attention_types?|local_attention.*|.*window_size"
    r"|alibi|(dim|d)_head|kv_channels|attention_head_(dim|size)|.*(de|en)coder_attention_heads"
)


@dataclasses.dataclass(frozen=True)
class Unmapped:
    """Stands for a size that the config does not give. Only a kernel that needs it is refused."""

    reason: str


def model_from_config(name: str, saved: Any, stand_in: Model) -> Model:
    """Raises ValueError. `stand_in` gives a missing dtype or longest length."""
    whole = _load(saved)
    config = whole.get_text_config(decoder=True)
    heads, hidden = _size(config, "num_attention_heads"), _size(config, "hidden_size")
    if isinstance(hidden, Unmapped):
        raise ValueError(hidden.reason)
    positions = _size(config, "max_position_embeddings")
    sizes: dict[str, Any] = {
        "hidden": hidden,
        "intermediate": _size(config, "intermediate_size"),
        "vocabulary": _size(config, "vocab_size"),
        "heads": heads,
        "positions": positions if isinstance(positions, int) else stand_in.positions,
        "dtype": short_dtype(str(config.dtype or whole.dtype or stand_in.dtype)),
    }
    if isinstance(heads, Unmapped):
        return Model(name, **sizes, **dict.fromkeys(("kv_heads", "head_dim"), heads))  # type: ignore[arg-type]
    return Model(name, **sizes, **_attention(name, config, heads, hidden))


def _load(saved: Any) -> Any:
    if not isinstance(saved, dict):
        raise ValueError("it must hold one JSON object")
    if not isinstance(family := saved.get("model_type"), str):
        raise ValueError("it has no model_type, which says how to read it")
    if not importlib.util.find_spec("transformers"):
        raise ValueError("reading it needs transformers: install kcli's extra `models`")
    import transformers

    if family not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} has no model_type {family!r}, "
            "and a model's own code is never run"
        )
    try:
        with tempfile.TemporaryDirectory() as folder:  # it reads only plain UTF-8
            Path(folder, "config.json").write_text(json.dumps(saved))
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"transformers refuses it: {' '.join(str(error).split())}") from error


def _setting(config: Any, key: str) -> Any:
    try:
        return getattr(config, key, None)
    except RuntimeError:  # how transformers says so
        return Unmapped(f"its {key} differs between layers")


def _size(config: Any, key: str, default: int | Unmapped | None = None) -> int | Unmapped:
    value = _setting(config, key)
    if value is None:
        return default or Unmapped(f"its config has no {key}")
    if isinstance(value, list):
        return Unmapped(f"its {key} differs between layers")
    if not isinstance(value, Unmapped) and (type(value) is not int or value < 1):
        raise ValueError(f"{key} is {value!r}, but must be a positive whole number")
    return value


def _attention(name: str, config: Any, heads: int, hidden: int) -> dict[str, Any]:
    uneven = Unmapped(f"its config has no head_dim, and its {heads} heads do not divide {hidden}")
    head_dim = _size(config, "head_dim", uneven if hidden % heads else hidden // heads)
    value_dim = _size(config, "v_head_dim", head_dim)
    # No config says whether a model has sinks, and some do not mention their ALiBi.
    source = "".join(
        path.read_text("utf-8") for path in Path(inspect.getfile(type(config))).parent.glob("modeling_*.py")
    )
    settings = {"alibi": "alibi_tensor" in source} | config.to_dict()
    other = [key for key, value in settings.items() if value and _OTHER_ATTENTION.fullmatch(key)]
    is_latent = bool(settings.get("kv_lora_rank"))
    if is_latent and not other:
        return _latent_attention(config, heads, value_dim)
    if other or value_dim != head_dim:
        unmapped = Unmapped(f"kcli cannot map an attention with {other[0] if other else 'v_head_dim'}")
        latent = dict.fromkeys(("latent_dim", "rotary_dim") if is_latent else (), unmapped)
        return {
            "kv_heads": unmapped,
            "head_dim": value_dim if _setting(config, "v_head_dim") else unmapped,
        } | latent
    unnamed = (
        Unmapped("its config has multi_query, but no num_key_value_heads")
        if "multi_query" in settings
        else heads
    )
    kv_heads = _size(config, "num_key_value_heads", unnamed)
    if isinstance(kv_heads, int) and heads % kv_heads:
        raise ValueError(f"num_key_value_heads is {kv_heads}, which does not divide its {heads} heads")
    return {
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "window_left": _window_left(name, config),
        "softcap": _setting(config, "attn_logit_softcapping"),
        "sinks": "s_aux=" in source,
    }


def _latent_attention(config: Any, heads: int, value_dim: int | Unmapped) -> dict[str, Any]:
    rotary_dim = _size(config, "qk_rope_head_dim") if _setting(config, "qk_rope_head_dim") else 0
    parts = _size(config, "qk_nope_head_dim"), rotary_dim
    unknown = [part for part in parts if isinstance(part, Unmapped)]
    return {
        "kv_heads": heads,
        "head_dim": value_dim,
        "latent_dim": _size(config, "kv_lora_rank"),
        "rotary_dim": rotary_dim,
        "qk_head_dim": unknown[0] if unknown else sum(parts),
    }


def _window_left(name: str, config: Any) -> int | Unmapped | None:
    """Of the commoner kind of layer, where some have a window and others none."""
    kinds = collections.Counter(_setting(config, "layer_types") or ())
    is_sliding = kinds["sliding_attention"] >= max(1, kinds["full_attention"]) or not kinds
    if len(kinds) > 1:
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        log.warning(
            "%s has layers of several kinds (%s); taking %s_attention",
            name,
            counts,
            "sliding" if is_sliding else "full",
        )
    if not is_sliding or not _setting(config, "sliding_window"):
        return None
    window = _size(config, "sliding_window")
    return window - 1 if isinstance(window, int) else window  # it counts the query's own key
