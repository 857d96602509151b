import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from kcli import references
from kcli.kernels import context_parallel_decode
from tests.kernels.paged.support import make
from tests.support import DEVICE, ROOT, assert_right, scrambled, torchrun, upcast

LENGTHS = [300, 33, 0, 1]  # three ranks' shares of these hold every mix of empty and not
EXAMPLE = ROOT / "examples" / "context_parallel.py"


def share(whole, place, holders):
    """Every `holders`-th page of each sequence, in a cache of its own. No pages where `place` is None."""
    table, page_size = whole["block_tables"], whole["k_cache"].shape[2]
    columns = torch.arange(table.shape[1], device=DEVICE)
    columns = columns[:0] if place is None else columns[place::holders]
    pages = table[:, columns]
    return {
        "q": whole["q"],
        "k_cache": whole["k_cache"][pages.flatten()],
        "v_cache": whole["v_cache"][pages.flatten()],
        "seq_lens": (whole["seq_lens"][:, None] - columns * page_size).clamp(0, page_size).sum(1),
        "block_tables": torch.arange(pages.numel(), device=DEVICE).view(pages.shape),
    }


def check_on_ranks(folder, backend, ranks, calls):
    """A call is the whole problem, the ranks that hold keys, the group's ranks or None, and the scale."""
    rng = random.Random(0)
    for rank in range(ranks):
        own = []
        for whole, holders, members, scale in calls:
            part = share(whole, holders.index(rank) if rank in holders else None, len(holders))
            own.append(
                {name: scrambled(t, rng) for name, t in part.items()} | {"members": members, "scale": scale}
            )
        torch.save(own, folder / f"calls-{rank}.pt")
    interpret = "1" if DEVICE.type == "cpu" else "0"
    torchrun(ranks, Path(__file__).with_name("on_ranks.py"), folder, backend, TRITON_INTERPRET=interpret)

    by_call = zip(*(torch.load(folder / f"results-{rank}.pt") for rank in range(ranks)), strict=True)
    for (whole, holders, members, scale), results in zip(calls, by_call, strict=True):
        first, _ = results[holders[0]]
        exact = {name: upcast(tensor) for name, tensor in whole.items()}
        assert_right([first], *([references.paged_decode(**x, scale=scale)] for x in (exact, whole)))
        for rank, (result, collectives) in enumerate(results):
            if members is None or rank in members:
                assert torch.equal(result, first)
                assert collectives == 1
            else:
                assert (result, collectives) == (f"group does not include this process, rank {rank}", 0)


def test_a_backward_pass_through_it_raises(tmp_path):
    inputs = make([20])
    inputs["q"].requires_grad_()
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        out = context_parallel_decode(**inputs)
    finally:
        dist.destroy_process_group()
    with pytest.raises(NotImplementedError, match="context_parallel_decode has no backward pass"):
        (out + inputs["q"]).sum().backward()


def test_three_gloo_ranks_and_a_subgroup(tmp_path):
    calls = [
        (make(LENGTHS), [0, 2], None, None),
        (make(LENGTHS, dtype=torch.float32), [2, 0, 1], None, None),
        (make(LENGTHS, 3, 1, 21, 5, torch.float32), [1], None, 0.3),
        (make([700], 1, 1), [1, 2], [1, 2], 0.1),
    ]
    check_on_ranks(tmp_path, "gloo", 3, calls)


@pytest.mark.gpu
def test_one_nccl_rank(tmp_path):
    calls = [(make([5000, *LENGTHS], 32, 8, 128, dtype=torch.bfloat16), [0], None, None)]
    check_on_ranks(tmp_path, "nccl", 1, calls)


def test_the_example():
    ranks = torch.cuda.device_count() or 2
    assert f"{ranks} rank(s) match one pass over all keys" in torchrun(ranks, EXAMPLE)


def test_mistakes_are_named_before_the_collective():
    inputs = make([5])
    with pytest.raises(RuntimeError, match="init_process_group"):
        context_parallel_decode(**inputs)
    with pytest.raises(
        ValueError, match=r"q has shape \[1, 1, 4, 32\], but must be \[batch, heads, head_dim\]"
    ):
        context_parallel_decode(**inputs | {"q": inputs["q"][:, None]})
