"""The models that `--model` takes: Liger's seven by name, and any other by its Hugging Face config.json."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from kcli.api import Model, Unsupported, option_name
from kcli.core.cases import case_fields
from kcli.core.errors import InputError, match_name
from kcli.core.model_config import Unmapped, model_from_config
from kcli.core.registry import LoadedPlugin
from kcli.core.spelling import format_value, split_list

_DEEPSEEK: dict[str, Any] = {"latent_dim": 512, "rotary_dim": 64, "qk_head_dim": 192}
MODELS = {
    model.name: model
    for model in (
        Model("llama_2_7b", 4096, 11008, 32000, 32, 32, 4096),
        Model("llama_3_8b", 4096, 14336, 128256, 32, 8, 8192),
        Model("qwen2.5_7b", 3584, 18944, 152064, 28, 4, 32768),
        Model("qwen2.5_14b", 5120, 13824, 152064, 40, 8, 32768),
        Model("qwen2.5_72b", 8192, 29568, 152064, 64, 8, 32768),
        Model("deepseek_v2_lite", 2048, 10944, 102400, 16, 16, 163840, **_DEEPSEEK),
        Model("deepseek_v3", 7168, 18432, 129280, 128, 128, 163840, **_DEEPSEEK),
    )
}
DEFAULT_MODEL = MODELS["llama_3_8b"]

_LARGEST_CONFIG = 16 << 20  # the weights lie in the same folder, one tab key away


def why_not_for(plugin: LoadedPlugin, model: Model) -> str | None:
    """If the model does not use this kernel."""
    try:
        if plugin.spec.for_model:
            _fields_for(plugin.spec.for_model, model)
    except Unsupported as reason:
        return f"{plugin.name} does not take {model.name}: {reason}"
    return None


def models_for(plugin: LoadedPlugin, models: Iterable[Model], notice: Callable[[str], None]) -> list[Model]:
    """Those that use this kernel. The others are left out with a notice."""
    reasons = {model: why_not_for(plugin, model) for model in models}
    for reason in filter(None, reasons.values()):
        notice(f"Left out, since {reason}.")
    return [model for model, reason in reasons.items() if not reason]


def apply_model(
    plugin: LoadedPlugin, model: Model | None, typed: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that the model sets, unless they were typed; and the labels that its rows get."""
    if model is None:
        return {}, {}
    if not plugin.spec.for_model:
        raise InputError(f"{plugin.name} takes no model: its plugin has no for_model")
    if reason := why_not_for(plugin, model):
        raise InputError(reason)
    fields = {field.name: field for field in case_fields(plugin.spec.case)}
    mapped = {
        name: value for name, value in _fields_for(plugin.spec.for_model, model).items() if name not in typed
    }
    for name, value in mapped.items():
        if isinstance(value, Unmapped):
            raise InputError(
                f"{model.name} sets no {option_name(name)}, since {value.reason}; give that option yourself"
            )
        if name not in fields:
            raise InputError(f"{model.name} needs {option_name(name)}, which {plugin.name} does not have")
    try:
        settings = {name: fields[name].parse(format_value(value)) for name, value in mapped.items()}
    except InputError as error:
        raise InputError(f"with {model.name}, {error}; give that option yourself") from None
    return settings, {"model": model.name, "model_fields": list(settings)}


def _fields_for(for_model: Callable[[Model], Mapping[str, Any]], model: Model) -> Mapping[str, Any]:
    try:
        return for_model(model)
    except TypeError as error:  # it may have computed with a size that is unknown
        reasons = dict.fromkeys(value.reason for value in vars(model).values() if isinstance(value, Unmapped))
        if Unmapped.__name__ in str(error):
            raise InputError(
                f"{model.name} lacks a size that the plugin needs: {'; '.join(reasons)}"
            ) from None
        raise


def find_models(texts: Collection[str]) -> list[Model]:
    """From an option that may be repeated, or hold a list."""
    pieces = [p for text in texts for p in ([text] if Path(text).expanduser().exists() else split_list(text))]
    models = list(dict.fromkeys(map(find_model, pieces)))
    names = [model.name for model in models]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--model names two different models {twice[0]!r}: rename one's file or folder")
    return models


def find_model(text: str) -> Model:
    """By name, or by the path of a config.json or of its folder."""
    try:
        return MODELS[match_name("model", text, MODELS)]
    except InputError as unknown:
        path = Path(text.strip()).expanduser()
        if not text.strip() or not (path.exists() or "/" in text or path.suffix.lower() == ".json"):
            raise InputError(f"{unknown}, or the path of a config.json") from None
    path = path / "config.json" if path.is_dir() else path
    try:
        if path.stat().st_size > _LARGEST_CONFIG:
            raise ValueError("it is too large to be a config.json")
        return model_from_config(_name_of(path), json.loads(path.read_bytes()), DEFAULT_MODEL)
    except OSError as error:
        raise InputError(f"--model: cannot read {str(path)!r}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"--model: {str(path)!r} is not valid JSON: {error}") from error
    except ValueError as error:
        raise InputError(f"--model: {str(path)!r}: {error}") from error


def _name_of(path: Path) -> str:
    if path.name.lower() != "config.json":
        return path.stem
    folder = path.parent.resolve()
    # In the hub's cache, the folder is models--OWNER--NAME/snapshots/COMMIT.
    return folder.parents[1].name.split("--")[-1] if folder.parent.name == "snapshots" else folder.name
