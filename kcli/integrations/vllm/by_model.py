"""The classes that are registered.

vLLM has one kind of backend for MLA and one for the rest, and one name here serves both. So the class is
chosen when vLLM looks it up, by the model that it is loading.
"""

from typing import Any

from vllm.config import get_current_vllm_config_or_none


def __getattr__(name: str) -> Any:
    if name not in ("KcliBackend", "CustomBackend"):
        raise AttributeError(name)
    config = get_current_vllm_config_or_none()
    if config and config.model_config and config.model_config.use_mla:
        from kcli.integrations.vllm import mla

        return getattr(mla, name.replace("Backend", "MlaBackend"))
    from kcli.integrations.vllm import backend

    return getattr(backend, name)
