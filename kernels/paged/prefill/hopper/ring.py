"""Rings of shared-memory buffers between a producer and its consumers. Step n uses stage n % stages."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kcli.kernels.paged.prefill.item import Item
from kcli.kernels.runtime.compat import thread_barrier

_FIELDS = gl.constexpr(len(Item._fields))
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_ITEM_STAGES = gl.constexpr(2)


class Ring(NamedTuple):
    buffers: gl.shared_memory_descriptor  # indexed by stage
    full: gl.shared_memory_descriptor  # a barrier for each stage
    free: gl.shared_memory_descriptor


@gluon.jit
def new_barriers(BARRIERS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Each must be used. An unused one shares memory with a tile, and its state can later overwrite that."""
    barriers = gl.allocate_shared_memory(gl.int64, [BARRIERS, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(BARRIERS):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def new_ring(buffers: gl.shared_memory_descriptor, STAGES: gl.constexpr, CONSUMERS: gl.constexpr) -> Ring:
    return Ring(buffers, new_barriers(STAGES, 1), new_barriers(STAGES, CONSUMERS))


@gluon.jit
def stage_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _parity(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def wait_free(ring: Ring, step: gl.tensor) -> None:
    mbarrier.wait(ring.free.index(stage_of(ring, step)), _parity(ring, step) ^ 1)


@gluon.jit
def wait_full(ring: Ring, step: gl.tensor) -> None:
    mbarrier.wait(full_barrier(ring, step), _parity(ring, step))


@gluon.jit
def full_barrier(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.full.index(stage_of(ring, step))


@gluon.jit
def buffer_of(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.buffers.index(stage_of(ring, step))


@gluon.jit
def release(ring: Ring, step: gl.tensor) -> None:
    mbarrier.arrive(ring.free.index(stage_of(ring, step)))


@gluon.jit
def new_item_ring(READERS: gl.constexpr) -> Ring:
    fields = gl.allocate_shared_memory(gl.int32, [_ITEM_STAGES * _FIELDS, 1], _UNSWIZZLED)
    return new_ring(fields, _ITEM_STAGES, READERS)  # type: ignore[no-any-return]


@gluon.jit
def send_item(ring: Ring, step: gl.tensor, item: Item) -> None:
    """An item without tiles says that there are no more."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    wait_free(ring, step)
    for field in gl.static_range(_FIELDS):
        ring.buffers.index(stage_of(ring, step) * _FIELDS + field).store(
            gl.full([1], item[field], gl.int32, layout)
        )
    thread_barrier()
    mbarrier.arrive(full_barrier(ring, step))


@gluon.jit
def receive_item(ring: Ring, step: gl.tensor) -> Item:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    wait_full(ring, step)
    fields: gl.tuple = ()
    for field in gl.static_range(_FIELDS):
        fields += (gl.sum(ring.buffers.index(stage_of(ring, step) * _FIELDS + field).load(layout)),)
    thread_barrier()
    release(ring, step)
    return Item(*fields)
