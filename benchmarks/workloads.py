"""The model and the prompts that both engines are timed on."""

import random

from transformers import LlamaConfig

NEW_TOKENS = 128


def llama_3_8b() -> LlamaConfig:
    return LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=16384,
        eos_token_id=None,
        pad_token_id=0,
    )


def prompts(count: int, shortest: int, longest: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(1, 128256), k=rng.randint(shortest, longest)) for _ in range(count)]
