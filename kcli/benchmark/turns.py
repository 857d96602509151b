"""Taking turns on a GPU, since two processes that share one would time each other."""

import errno
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from kcli.benchmark import environment

WAITING = "Waiting for another kcli that is timing on this GPU."
_POLL_SECONDS = 0.2


@contextmanager
def own_turn(device: torch.device, on_wait: Callable[[], None]) -> Iterator[None]:
    """Wait until no other kcli on this machine is timing on the card. `on_wait` is called meanwhile."""
    card = environment.card_id(device)
    # An abstract socket's name is a lock that all users see, and that ends with its process.
    with socket.socket(socket.AF_UNIX) as lock:
        while card and not _acquire(lock, f"\0kcli-{card}"):
            on_wait()
            time.sleep(_POLL_SECONDS)
        yield


def _acquire(lock: socket.socket, name: str) -> bool:
    try:
        lock.bind(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
