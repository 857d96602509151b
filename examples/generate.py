"""Greedy generation with a Llama-family model, for prompts of different lengths, over a paged KV cache.

    pip install transformers
    python examples/generate.py "What is the capital of France?" "Count to five." --check

Every layer's attention is `append_kv` and `paged_decode`. The prompts go through them too, as one step with
many new tokens: padding on the left falls at negative positions, which both ignore, so there is no mask.
Without a GPU the kernels run in Triton's interpreter, at many seconds a token.
"""

import argparse
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from kcli.kernels import append_kv, paged_decode

PAGE_SIZE = 16
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class PagedCache:
    """Each layer's pages, and the table that all layers share."""

    def __init__(self, model: PreTrainedModel, lengths: list[int], new_tokens: int) -> None:
        config = model.config
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        counts = [-(-(length + new_tokens) // PAGE_SIZE) for length in lengths]
        shape = config.num_hidden_layers, 2, sum(counts), config.num_key_value_heads, PAGE_SIZE, head_dim
        self.layers = torch.empty(shape, dtype=model.dtype, device=model.device)
        pages = torch.arange(sum(counts), device=model.device).split(counts)
        self.block_tables = pad_sequence(list(pages), batch_first=True, padding_value=-1)
        self.seq_lens = torch.tensor(lengths, device=model.device)


def paged_attention(
    layer: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, *, paged_cache: PagedCache,
    scaling: float, sliding_window: int | None = None, softcap: float | None = None,
    s_aux: Tensor | None = None, **unused: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """What transformers calls in each layer, with q, k and v as [B, heads, T, D]."""
    paged = *paged_cache.layers[layer.layer_idx], paged_cache.seq_lens, paged_cache.block_tables
    append_kv(k.transpose(1, 2), v.transpose(1, 2), *paged)
    window_left = None if sliding_window is None else sliding_window - 1
    options = {"scale": scaling, "window_left": window_left, "softcap": softcap, "sinks": s_aux}
    return paged_decode(q.transpose(1, 2), *paged, **options), None


AttentionInterface.register("kcli", paged_attention)


@torch.inference_mode()
def generate(model: PreTrainedModel, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    model.set_attn_implementation("kcli")
    cache = PagedCache(model, list(map(len, prompts)), new_tokens)
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    tokens = pad_sequence(rows, batch_first=True, padding_side="left")
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    answers: list[list[int]] = [[] for _ in prompts]
    for _ in range(new_tokens):
        positions = cache.seq_lens[:, None] + torch.arange(-tokens.shape[1], 0, device=model.device)
        step = model(
            tokens, position_ids=positions.clamp_min(0), use_cache=False, logits_to_keep=1, paged_cache=cache
        )
        tokens = step.logits.argmax(-1)
        for answer, (token,) in zip(answers, tokens.tolist(), strict=True):
            if not answer or answer[-1] not in ends:
                answer.append(token)
        running = torch.tensor([answer[-1] not in ends for answer in answers], device=model.device)
        if not running.any():
            break
        cache.seq_lens = (cache.seq_lens + 1) * running  # a row of length 0 reads and writes nothing
    return answers


def generate_with_transformers(model: PreTrainedModel, prompt: list[int], new_tokens: int) -> list[int]:
    model.set_attn_implementation("eager")
    tokens = torch.tensor([prompt], device=model.device)
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": new_tokens}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **greedy)[0, len(prompt) :].tolist()


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    examples = [
        "What is the capital of France?",
        "Name three colours of the rainbow, and say why it has them.",
    ]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=examples)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--new-tokens", type=int, default=64 if device == "cuda" else 8, metavar="N")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--check", action="store_true", help="fail unless transformers gives the same tokens")
    args = parser.parse_args()
    if args.new_tokens < 1:
        parser.error(f"--new-tokens is {args.new_tokens}, but must be at least 1")

    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.dtype]).to(device)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {error}")
    if not hasattr(model.config, "num_key_value_heads"):
        parser.error(f"{args.model} is a {model.config.model_type}, which is not of the Llama family")
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in args.prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    else:
        prompts = tokenizer(args.prompts)["input_ids"]
    if not all(prompts):
        parser.error("a prompt has no tokens")

    answers = generate(model, prompts, args.new_tokens)
    for text, prompt, answer in zip(args.prompts, prompts, answers, strict=True):
        print(f"> {text}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
        if args.check and answer != (theirs := generate_with_transformers(model, prompt, args.new_tokens)):
            raise SystemExit(f"transformers gives other tokens: {tokenizer.decode(theirs)!r}")
    if args.check:
        print(f"All {sum(map(len, answers))} tokens equal transformers' own.")


if __name__ == "__main__":
    main()
