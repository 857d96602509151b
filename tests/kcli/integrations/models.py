"""Tiny random models, whose attention is sharp enough that a wrong key or score changes their logits."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import DEVICE

VOCABULARY = 128
WINDOW = 4

_SHARED = {
    "vocab_size": VOCABULARY, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "initializer_range": 0.08, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0,
}  # fmt: skip
_GQA = {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64}
_WINDOWED = _GQA | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _WINDOWED | {"query_pre_attn_scalar": 16}
FAMILIES = {
    "llama": _GQA,
    "qwen2": _GQA,
    "qwen3": _GQA,
    "mistral": _GQA | {"sliding_window": WINDOW},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA,
    "gpt_oss": _WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    # The real head sizes: 192 for K and 128 for V, over a latent cache of 512 + 64.
    "deepseek_v3": {
        "intermediate_size": 256,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "first_k_dense_replace": 2,
    },
    "gemma4_text": _WINDOWED | {"global_head_dim": 512, "vocab_size_per_layer_input": VOCABULARY},
}


def tiny_model(family, kind=AutoModelForCausalLM, **changes):
    config = AutoConfig.for_model(family, **_SHARED | FAMILIES.get(family, {}) | changes)
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data = torch.linspace(3, 7, len(parameter))
    return model.to(DEVICE)
