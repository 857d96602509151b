"""Train one layer of multi-token attention to look values up, with the kernels and with the reference.

    python examples/train_mta.py

A sequence lists keys, each followed by its value, and then asks for each key again in another order. The
value's token is not like the key's, so one ordinary attention layer cannot find it. A convolution over the
scores can move a match one key on. Both models start alike and see the same batches, so their losses should
agree. Without a GPU the kernels run in Triton's interpreter: try --steps 2 --batch 1 --pairs 2.
"""

import argparse
import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from kcli import references
from kcli.kernels import MTAAttention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KEYS = VALUES = 64
HEADS, HEAD_DIM = 2, 32
WIDTH = HEADS * HEAD_DIM


class ReferenceAttention(MTAAttention):
    """The same parameters, in plain PyTorch."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = references.mta_attention(q, k, v, **dict(self.named_parameters(recurse=False)))
        return references.gated_norm(out, self.norm.weight, self.gate.weight, self.gate.bias)


class Model(nn.Module):
    def __init__(self, attention: type[MTAAttention]) -> None:
        super().__init__()
        self.embed = nn.Embedding(KEYS + VALUES, WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention = attention(HEADS, HEAD_DIM)
        self.read_out = nn.Linear(WIDTH, VALUES)

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.project(self.embed(tokens)).unflatten(2, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        return self.read_out(self.attention(q, k, v).transpose(1, 2).flatten(2))


def draw_batch(batch: int, pairs: int) -> tuple[Tensor, Tensor]:
    """Tokens [batch, 3 · pairs], and the values that the last `pairs` of them ask for."""
    keys, values = torch.rand(batch, KEYS).argsort()[:, :pairs], torch.randint(VALUES, (batch, pairs))
    order = torch.rand(batch, pairs).argsort()
    listing = torch.stack([keys, KEYS + values], dim=2).flatten(1)
    return torch.cat([listing, keys.gather(1, order)], dim=1).to(DEVICE), values.gather(1, order).to(DEVICE)


def train(attention: type[MTAAttention], steps: int, batch: int, pairs: int) -> Iterator[float]:
    torch.manual_seed(0)
    model = Model(attention).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        tokens, answers = draw_batch(batch, pairs)
        loss = F.cross_entropy(model(tokens)[:, -pairs:].flatten(0, 1), answers.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--pairs", type=int, default=24, help=f"keys in a sequence, up to {KEYS}")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.pairs) < 1 or options.pairs > KEYS:
        parser.error(f"--steps, --batch and --pairs must be at least 1, and --pairs at most {KEYS}")

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # the kernels keep fp32's precision too
        ours, theirs = (list(train(layer, **vars(options))) for layer in (MTAAttention, ReferenceAttention))
    print("step  kernels  reference")
    for step in sorted({*range(0, options.steps, max(1, options.steps // 10)), options.steps - 1}):
        print(f"{step:4}  {ours[step]:7.4f}  {theirs[step]:9.4f}")
    print(f"largest gap at any step: {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.1e}")


if __name__ == "__main__":
    main()
