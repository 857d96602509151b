"""Seconds for transformers' `generate` on a padded batch, for Llama-3-8B's shape with random weights."""

import argparse
import statistics
import time
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel
from workloads import NEW_TOKENS, llama_3_8b, prompts

from kcli.integrations.transformers import register

IMPLEMENTATIONS = ("kcli", "sdpa")
WORKLOADS = {
    "short": ((16, 16, 128), {}),
    "chat": ((16, 64, 2048), {}),
    "chat-static": ((16, 64, 2048), {"cache_implementation": "static"}),  # which transformers compiles
}


def seconds(model: PreTrainedModel, implementation: str, ids: torch.Tensor, **options: Any) -> float:
    model.set_attn_implementation(implementation)
    mask = (ids != 0).long()
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N")
    args = parser.parse_args()

    register()
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(llama_3_8b()).eval()
    print("| workload | " + " | ".join(IMPLEMENTATIONS) + " |")
    for name in args.workload:
        sizes, options = WORKLOADS[name]
        ids = pad_sequence(
            [*map(torch.tensor, prompts(*sizes))], batch_first=True, padding_side="left"
        ).cuda()
        rounds = [
            [seconds(model, each, ids, **options) for each in IMPLEMENTATIONS]
            for _ in range(1 + args.repeats)
        ]
        times = zip(*rounds[1:], strict=True)  # the first warms up
        cells = (f"{statistics.median(t):.2f} ({min(t):.2f} to {max(t):.2f})" for t in times)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
