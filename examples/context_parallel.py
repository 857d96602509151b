"""Decode one step over a KV cache whose pages are dealt out to the ranks.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Each rank takes one GPU. Without GPUs, the ranks run on the CPU, in Triton's interpreter.
"""

import os

import torch
import torch.distributed as dist

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from kcli import references
from kcli.kernels import context_parallel_decode

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 8, 2, 64, 16
LENGTHS = [500, 130, 7]  # the last fits one page, so only rank 0 holds any of it


def join_group() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if local_rank >= gpus:
        raise SystemExit(f"each rank needs its own GPU, and this machine has {gpus}: lower --nproc-per-node")
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def main() -> None:
    if not dist.is_torchelastic_launched():
        raise SystemExit(f"start this with: torchrun --standalone --nproc-per-node 2 {__file__}")
    torch.set_default_device(join_group())
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Every rank draws the whole cache only to check the result. A server would hold just its own pages.
    torch.manual_seed(0)
    batch, width = len(LENGTHS), -(-max(LENGTHS) // PAGE_SIZE)
    q = torch.randn(batch, HEADS, HEAD_DIM)
    k_cache, v_cache = torch.randn(2, batch * width, KV_HEADS, PAGE_SIZE, HEAD_DIM)
    seq_lens, block_tables = torch.tensor(LENGTHS), torch.arange(batch * width).view(batch, width)

    # A sequence's page i lives on rank i % ranks. Only its last page is partly filled, here as in the whole.
    columns = torch.arange(width)[rank::ranks]
    pages = block_tables[:, columns].flatten()
    own_lens = (seq_lens[:, None] - columns * PAGE_SIZE).clamp(0, PAGE_SIZE).sum(1)
    own_tables = torch.arange(len(pages)).view(batch, len(columns))
    out = context_parallel_decode(q, k_cache[pages], v_cache[pages], own_lens, own_tables)

    torch.testing.assert_close(out, references.paged_decode(q, k_cache, v_cache, seq_lens, block_tables))
    dist.barrier()
    if rank == 0:
        print(f"{ranks} rank(s) match one pass over all keys; rank 0 holds {own_lens.tolist()} of {LENGTHS}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
