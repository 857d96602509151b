"""The work items in a mailbox. An item without tiles says that there are no more."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kcli.kernels.common.hopper.mailbox import Mailbox, new_mailbox, read, receive
from kcli.kernels.paged.prefill.item import Item

_FIELDS = gl.constexpr(len(Item._fields))


@gluon.jit
def new_item_mailbox(STEPS_AHEAD: gl.constexpr) -> Mailbox:
    """The scheduler waits for K's loader, which is at most so many steps ahead of the consumers."""
    ITEMS: gl.constexpr = STEPS_AHEAD + 4  # also the consumers' last and present, the loader's, and the new
    return new_mailbox(ITEMS, _FIELDS)  # type: ignore[no-any-return]


@gluon.jit
def read_item(mailbox: Mailbox, index: gl.tensor) -> Item:
    return Item(*read(mailbox, index))


@gluon.jit
def receive_item(mailbox: Mailbox, index: gl.tensor) -> Item:
    return Item(*receive(mailbox, index))
