"""Give a small Llama multi-token attention, train it on packed documents, save it, load it, and generate.

    python examples/train_mta.py

A document is some tokens, and then the same again. To copy them, a model must find its current token and
read the one after it. One layer of ordinary attention cannot, but a convolution over the scores can move a
match one key on. Without a GPU the kernels run in Triton's interpreter: try
--steps 1 --batch 1 --seq-len 4 --longest 2.
"""

import argparse
import os
import tempfile

import torch
from torch import Tensor, nn

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from transformers import AttentionInterface, AttentionMaskInterface, LlamaConfig, LlamaForCausalLM, LlamaModel

from kcli.kernels import MTAAttention, MTACache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, IGNORED = 64, -100


def attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    position_ids: Tensor,
    mta_caches: list[MTACache] | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    cache, doc_ids = mta_caches[module.layer_idx] if mta_caches else None, None
    if q.shape[2] > 1:  # transformers packs documents by starting each one's positions at 0
        doc_ids = (position_ids == 0).cumsum(1).expand(len(q), -1)
        if attention_mask is not None:
            doc_ids = doc_ids.masked_fill(attention_mask == 0, -1)
    return module.mta(q, k, v, doc_ids, cache=cache).transpose(1, 2), None


AttentionInterface.register("mta", attend)
AttentionMaskInterface.register("mta", lambda attention_mask=None, **_: attention_mask)  # keep it [B, L]


class MTALlamaModel(LlamaModel):
    def __init__(self, config: LlamaConfig) -> None:
        config._attn_implementation = "mta"
        super().__init__(config)
        for layer in self.layers:  # without the gated norm, it starts as the plain model exactly
            layer.self_attn.mta = MTAAttention(config.num_attention_heads, config.head_dim, gated_norm=False)
        self.post_init()


class MTALlama(LlamaForCausalLM):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.model = MTALlamaModel(config)
        self.post_init()


def draw_tokens(longest: int) -> list[int]:
    return torch.randperm(VOCABULARY)[: torch.randint(max(2, longest // 2), longest + 1, ())].tolist()


def packed_batch(batch: int, length: int, longest: int) -> dict[str, Tensor]:
    """Documents one after another, cut into rows. Only a copy's tokens after its first can be predicted."""
    columns: dict[str, list[int]] = {"input_ids": [], "position_ids": [], "labels": []}
    while len(columns["labels"]) < batch * length:
        tokens, room = draw_tokens(longest), length - len(columns["labels"]) % length
        columns["input_ids"] += (2 * tokens)[:room]
        columns["position_ids"] += range(2 * len(tokens))[:room]
        columns["labels"] += ([IGNORED] * (len(tokens) + 1) + tokens[1:])[:room]
    return {name: torch.tensor(values, device=DEVICE).view(batch, length) for name, values in columns.items()}


def train(model: MTALlama, steps: int, batch: int, length: int, longest: int) -> None:
    optimizer = torch.optim.Adam(model.train().parameters(), lr=5e-3)
    for step in range(steps):
        loss = model(**packed_batch(batch, length, longest), use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % max(1, steps // 10) == 0 or step == steps - 1:
            print(f"step {step:4}: loss {loss.item():.4f}")


@torch.no_grad()
def generate(model: MTALlama, prompts: list[list[int]], count: int) -> list[list[int]]:
    """Greedily. transformers' own cache lacks the last queries, so each layer gets an `MTACache`."""
    width = max(map(len, prompts))
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE)
    positions = torch.tensor([range(len(prompt) - width, len(prompt)) for prompt in prompts], device=DEVICE)
    caches, mask, new = [MTACache(width + count) for _ in model.model.layers], positions >= 0, []
    for _ in range(count):
        result = model(
            tokens, attention_mask=mask, position_ids=positions, mta_caches=caches, use_cache=False
        )
        tokens, positions, mask = result.logits[:, -1:].argmax(2), positions[:, -1:] + 1, None
        new.append(tokens)
    return torch.cat(new, dim=1).tolist()


def small_llama() -> LlamaForCausalLM:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--longest", type=int, default=16, help=f"tokens to copy, 2 to {VOCABULARY}")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch) < 1 or not 2 <= options.longest <= min(
        VOCABULARY, options.seq_len // 2
    ):
        parser.error(
            f"--steps and --batch must be positive, and --longest 2 to {VOCABULARY} and half --seq-len"
        )

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as trained:
        small_llama().save_pretrained(plain)  # stands in for a pretrained model
        model = MTALlama.from_pretrained(plain).to(DEVICE)
        train(model, options.steps, options.batch, options.seq_len, options.longest)
        model.save_pretrained(trained)
        model = MTALlama.from_pretrained(trained).to(DEVICE)

    originals = [draw_tokens(options.longest) for _ in range(options.batch)]
    copies = generate(model, [tokens + tokens[:1] for tokens in originals], options.longest - 1)
    right = sum(copy[: len(tokens) - 1] == tokens[1:] for tokens, copy in zip(originals, copies, strict=True))
    print(f"the loaded model copied {right} of {len(originals)} new documents without a mistake")


if __name__ == "__main__":
    main()
