"""How the scheduler's work items reach the other warps. An item without tiles says that there are no more."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kcli.kernels.paged.hopper.ring import barrier_of, new_barriers, wait_for
from kcli.kernels.paged.prefill.item import Item
from kcli.kernels.runtime.compat import thread_barrier

_FIELDS = gl.constexpr(len(Item._fields))
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Mailbox(NamedTuple):
    fields: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # a barrier for each item that it holds


@gluon.jit
def new_mailbox(STEPS_AHEAD: gl.constexpr) -> Mailbox:
    """Nobody releases an item. The scheduler waits for K's loader, which is at most so many steps ahead."""
    ITEMS: gl.constexpr = STEPS_AHEAD + 4  # also the consumers' last and present, the loader's, and the new
    fields = gl.allocate_shared_memory(gl.int32, [ITEMS * _FIELDS, 1], _UNSWIZZLED)
    return Mailbox(fields, new_barriers(ITEMS, 1))


@gluon.jit
def _field(mailbox: Mailbox, index: gl.tensor, FIELD: gl.constexpr) -> gl.shared_memory_descriptor:
    return mailbox.fields.index((index.to(gl.uint32) % mailbox.full.shape[0]).to(gl.int32) * _FIELDS + FIELD)


@gluon.jit
def send_item(mailbox: Mailbox, index: gl.tensor, item: Item) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    for field in gl.static_range(_FIELDS):
        _field(mailbox, index, field).store(gl.full([1], item[field], gl.int32, layout))
    thread_barrier()
    mbarrier.arrive(barrier_of(mailbox.full, index))


@gluon.jit
def read_item(mailbox: Mailbox, index: gl.tensor) -> Item:
    """One that has been received."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    fields: gl.tuple = ()
    for field in gl.static_range(_FIELDS):
        fields += (gl.sum(_field(mailbox, index, field).load(layout)),)
    return Item(*fields)


@gluon.jit
def receive_item(mailbox: Mailbox, index: gl.tensor) -> Item:
    wait_for(mailbox.full, index)
    thread_barrier()
    return read_item(mailbox, index)  # type: ignore[no-any-return]
