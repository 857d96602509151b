"""Rings of shared-memory buffers between a producer and its consumers. Step n uses stage n % stages."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from kcli.kernels.runtime.compat import thread_barrier


class Ring(NamedTuple):
    buffers: gl.shared_memory_descriptor  # indexed by stage
    full: gl.shared_memory_descriptor  # a barrier for each stage
    done: gl.shared_memory_descriptor  # at least as many, on which the consumers end their steps in turn


@gluon.jit
def new_barriers(BARRIERS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Each must be used. An unused one shares memory with a tile, and its state can later overwrite that."""
    barriers = gl.allocate_shared_memory(gl.int64, [BARRIERS, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(BARRIERS):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _in_turn(barriers: gl.shared_memory_descriptor, step: gl.tensor) -> gl.tuple:
    """The step's barrier, and the parity of its phase."""
    turn, index = step.to(gl.uint32) // barriers.shape[0], step.to(gl.uint32) % barriers.shape[0]
    return barriers.index(index.to(gl.int32)), (turn & 1).to(gl.int32)


@gluon.jit
def wait_for(barriers: gl.shared_memory_descriptor, step: gl.tensor, pred: gl.tensor = True) -> None:
    barrier, parity = _in_turn(barriers, step)
    mbarrier.wait(barrier, parity, pred)


@gluon.jit
def barrier_of(barriers: gl.shared_memory_descriptor, step: gl.tensor) -> gl.shared_memory_descriptor:
    return _in_turn(barriers, step)[0]


@gluon.jit
def stage_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def wait_free(ring: Ring, step: gl.tensor, LAG: gl.constexpr = 0) -> None:
    """Until the stage's previous contents are used, which is LAG steps after their own."""
    if step >= ring.full.shape[0]:
        wait_for(ring.done, step + (LAG - ring.full.shape[0]))


@gluon.jit
def buffer_of(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.buffers.index(stage_of(ring, step))


@gluon.jit
def publish(ring: Ring, step: gl.tensor) -> None:
    """Hands a stage that this partition's threads wrote to the consumers' MMAs."""
    fence_async_shared()
    thread_barrier()
    mbarrier.arrive(barrier_of(ring.full, step))


@gluon.jit
def finish_copies(ring: Ring, step: gl.tensor) -> None:
    """Waits for this partition's `copy_async`, and publishes the stage."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    publish(ring, step)


@gluon.jit
def release(ring: Ring, step: gl.tensor) -> None:
    mbarrier.arrive(barrier_of(ring.done, step))
