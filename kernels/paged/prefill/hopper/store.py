"""A consumer warpgroup's epilogue: the output or a partial, and where needed the repair and the combine."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kcli.kernels.common.hopper.hints import uniform
from kcli.kernels.common.hopper.layouts import accumulator, axes, by_sector, row_major
from kcli.kernels.common.hopper.mailbox import Mailbox
from kcli.kernels.common.softmax import SoftmaxState
from kcli.kernels.paged.prefill.call import Call
from kcli.kernels.paged.prefill.combine import arrives_last, combine
from kcli.kernels.paged.prefill.epilogue import finish, store_partial, store_rows
from kcli.kernels.paged.prefill.hopper.mailbox import read_item
from kcli.kernels.paged.prefill.item import Item, queries_at
from kcli.kernels.paged.prefill.repair import needs_repair, repair

_FEW_ROWS = gl.constexpr(8)


@gluon.jit
def _may_need_repair(acc: gl.tensor) -> gl.tensor:
    """A value that is not finite spoils its channel in every row, so one of a thread's two rows shows it."""
    upper = gl.split(acc.reshape(4, 2, 8, acc.shape[1]).permute(0, 2, 3, 1))[0]
    sums = gl.sum(gl.sum(upper.reshape(32, acc.shape[1] // 8, 4, 2), 1), 2)
    return uniform(gl.max(gl.where(gl.abs(sums) < float("inf"), 0, 1)))


@gluon.jit
def _combine(call: Call, item: Item, PART: gl.constexpr, SIZES: gl.constexpr) -> None:
    """A decoded token has few rows and many splits, and a chunk the reverse."""
    layout: gl.constexpr = row_major(SIZES.block_dv, 4, 4)
    if PART == 0 and item.end_row - item.first_row <= _FEW_ROWS:
        offsets, dims = axes(4, SIZES.block_dv, layout)
        combine(call, item, PART, offsets, dims, 16 if SIZES.block_dv <= 128 else 8, SIZES)
    else:
        rows, channels = axes(16, SIZES.block_dv, row_major(32, 4, 4))
        combine(call, item, PART, rows, channels, 512 // SIZES.block_dv, SIZES)


@gluon.jit
def _repair(call: Call, item: Item, PART: gl.constexpr, SIZES: gl.constexpr) -> None:
    WIDEST: gl.constexpr = max(SIZES.block_d, SIZES.block_dv)
    layout: gl.constexpr = row_major(WIDEST, 8, 4)
    offsets, dims = axes(2048 // WIDEST, SIZES.block_d, layout)
    repair(call, item, PART, offsets, dims, axes(2048 // WIDEST, SIZES.block_dv, layout)[1], SIZES)


@gluon.jit
def store(
    state: SoftmaxState, call: Call, items: Mailbox, index: gl.tensor, PART: gl.constexpr, SIZES: gl.constexpr
) -> None:
    """Each rare path reads the item anew, so that the common one loads only its own few fields."""
    FIRST_ROW: gl.constexpr = PART * SIZES.part_rows
    item = read_item(items, index)
    rows, dims = axes(SIZES.part_rows, SIZES.block_dv, accumulator(SIZES.block_dv))
    queries = queries_at(FIRST_ROW + rows, item, SIZES)
    is_spoilt = _may_need_repair(state.acc)
    if is_spoilt:
        is_spoilt = uniform(needs_repair(state, queries, dims, SIZES))
    if is_spoilt:
        _repair(call, read_item(items, index), PART, SIZES)
    elif item.splits == 1:
        out = finish(state, queries, call, SIZES).to(call.pointers.q.dtype.element_ty)
        offsets, channels = axes(SIZES.part_rows, SIZES.block_dv, by_sector(SIZES.block_dv))
        out = gl.convert_layout(out, by_sector(SIZES.block_dv))
        store_rows(out, queries_at(FIRST_ROW + offsets, item, SIZES), channels, call, SIZES)
    else:
        store_partial(state, FIRST_ROW + rows, dims, call, read_item(items, index), SIZES)
    if item.splits > 1:
        item = read_item(items, index)
        if arrives_last(call, item, PART, SIZES):
            _combine(call, item, PART, SIZES)
