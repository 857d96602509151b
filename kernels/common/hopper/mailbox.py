"""How a scheduler's work items, which are tuples of integers, reach the other warps."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kcli.kernels.common.hopper.layouts import UNSWIZZLED
from kcli.kernels.common.hopper.ring import barrier_of, new_barriers, wait_for
from kcli.kernels.runtime.compat import thread_barrier


class Mailbox(NamedTuple):
    fields: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # a barrier for each item that it holds


@gluon.jit
def new_mailbox(ITEMS: gl.constexpr, FIELDS: gl.constexpr) -> Mailbox:
    """Nobody releases an item, so the scheduler must be fewer than ITEMS ahead of every reader."""
    return Mailbox(
        gl.allocate_shared_memory(gl.int32, [ITEMS * FIELDS, 1], UNSWIZZLED), new_barriers(ITEMS, 1)
    )


@gluon.jit
def _field(mailbox: Mailbox, index: gl.tensor, FIELD: gl.constexpr) -> gl.shared_memory_descriptor:
    ITEMS: gl.constexpr = mailbox.full.shape[0]
    slot = (index.to(gl.uint32) % ITEMS).to(gl.int32)
    return mailbox.fields.index(slot * (mailbox.fields.shape[0] // ITEMS) + FIELD)


@gluon.jit
def send(mailbox: Mailbox, index: gl.tensor, item: gl.tuple) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    for field in gl.static_range(len(item)):
        _field(mailbox, index, field).store(gl.full([1], item[field], gl.int32, layout))
    thread_barrier()
    mbarrier.arrive(barrier_of(mailbox.full, index))


@gluon.jit
def read(mailbox: Mailbox, index: gl.tensor) -> gl.tuple:
    """An item that has been received."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    fields: gl.tuple = ()
    for field in gl.static_range(mailbox.fields.shape[0] // mailbox.full.shape[0]):
        fields += (gl.sum(_field(mailbox, index, field).load(layout)),)
    return fields


@gluon.jit
def receive(mailbox: Mailbox, index: gl.tensor) -> gl.tuple:
    wait_for(mailbox.full, index)
    thread_barrier()
    return read(mailbox, index)
