"""How tiles lie in registers and in shared memory. All elements in shared memory have 16 bits."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kcli.kernels.runtime.compat import reinterpret

# A swizzled tile is stored as strips of this many columns, one after the other.
BOX_COLUMNS = gl.constexpr(64)
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))  # for vectors


@gluon.constexpr_function
def swizzled(columns: int, rank: int = 2) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(2 * columns, 128), element_bitwidth=16, rank=rank)


@gluon.constexpr_function
def accumulator(columns: int, widest: int = 128) -> gl.NVMMADistributedLayout:
    """Of one warpgroup's MMA. A warp must start with 154 registers for an instruction of 256 columns."""
    return gl.NVMMADistributedLayout(
        version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, min(columns, widest), 16]
    )


@gluon.constexpr_function
def row_major(columns: int, vector: int, warps: int) -> gl.BlockedLayout:
    """Each thread holds `vector` adjacent elements, and no row crosses warps."""
    lanes = min(32, columns // vector)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def as_boxes(tiles: gl.shared_memory_descriptor, ROWS: gl.constexpr) -> gl.shared_memory_descriptor:
    """[tiles, rows, columns] as boxes of ROWS × BOX_COLUMNS, in the order tile, strip, rows."""
    BOXES: gl.constexpr = tiles.shape[0] * tiles.shape[1] * tiles.shape[2] // (ROWS * BOX_COLUMNS)
    return reinterpret(tiles, tiles.dtype, [BOXES, ROWS, BOX_COLUMNS], tiles.layout)


@gluon.jit
def pieces_of(tiles: gl.shared_memory_descriptor, index: gl.tensor, COLUMNS: gl.constexpr) -> gl.tuple:
    """The buffers that hold a tile of so many columns."""
    PIECES: gl.constexpr = COLUMNS // tiles.shape[2]
    pieces: gl.tuple = ()
    for piece in gl.static_range(PIECES):
        pieces += (tiles.index(index * PIECES + piece),)
    return pieces


@gluon.jit
def axes(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def split_columns(columns: gl.tensor) -> gl.tuple:
    """An accumulator's columns as the lane's offset, plus a constant for each register.

    A mask should move the offset to its other side. Otherwise each column takes a register, and they spill.
    """
    return columns & 6, columns & -7


@gluon.constexpr_function
def by_sector(columns: int) -> gl.DistributedLinearLayout:
    """An accumulator's layout after one swap between lanes, so that a quad holds 16 adjacent elements."""
    in_a_thread = [[0, 1 << bit] for bit in range(columns.bit_length() - 1) if bit not in (2, 3)]
    return gl.DistributedLinearLayout(
        reg_bases=[*in_a_thread, [8, 0]],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, columns],
    )
