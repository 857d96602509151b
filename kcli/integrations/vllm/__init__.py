"""The attention backend for vLLM, which finds it through the entry-point group `vllm.general_plugins`.

Every vLLM process runs `register`, so that imports neither the backend nor the kernels.
"""

import logging

_BACKENDS = "kcli.integrations.vllm.by_model"


def register() -> None:
    """As KCLI where vLLM takes new names, and as CUSTOM unless another plugin holds that."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        if not AttentionBackendEnum.CUSTOM.is_overridden():
            register_backend(AttentionBackendEnum.CUSTOM, f"{_BACKENDS}.CustomBackend")
        if hasattr(AttentionBackendEnum, "register") and "KCLI" not in AttentionBackendEnum.__members__:
            register_backend("KCLI", f"{_BACKENDS}.KcliBackend")
    except Exception as error:  # which would stop vLLM, also for those who never ask for kcli
        logging.getLogger(__name__).warning("kcli's attention backend does not fit this vLLM: %r", error)
