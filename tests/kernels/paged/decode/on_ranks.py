"""One rank of test_context_parallel.py, under torchrun. Usage: on_ranks.py FOLDER BACKEND

Decodes each call saved in FOLDER/calls-RANK.pt, and saves the results, or errors, beside it.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from kcli.kernels import context_parallel_decode


class CollectiveCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "c10d"
        return func(*args, **(kwargs or {}))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group(sys.argv[2])
    results = []
    for arguments in torch.load(folder / f"calls-{dist.get_rank()}.pt"):
        members = arguments.pop("members")
        group = members and dist.new_group(members)
        try:
            with CollectiveCounter() as counter:
                results.append((context_parallel_decode(**arguments, group=group), counter.count))
        except ValueError as error:
            results.append((str(error), counter.count))
    torch.save(results, folder / f"results-{dist.get_rank()}.pt")
    dist.destroy_process_group()
