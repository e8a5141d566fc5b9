"""What tells one Hopper kernel from another: its tiles, its loads and its epilogue.

In every function here, `refs` has an attribute for each input, output and scratch buffer.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any

HEIGHT = 128  # Rows of a block's tile.
HALF = 64  # Rows of one multiplier.
DEPTH = 64  # Contracted elements in a step; 128 bytes, the width of the swizzle.
BLOCK = 128  # The same for FP8, where so many values, or so many squared, share a scale.
STRIPE = 8  # Swizzled copies start at multiples of this many rows.
WINDOW = 8  # A gather's index reaches the loader in this many runs of 64 at a time.


class Tile(NamedTuple):
    """One tile of the result, in int32 scalars."""

    steps: jax.Array
    matrix: jax.Array  # the expert
    row: jax.Array
    column: jax.Array
    low: jax.Array  # Only the tile's rows [low, high) belong to the result.
    high: jax.Array
    left: jax.Array  # a's first row; in a product of rows, counted from `row`
    right: jax.Array  # b's first row, in an outer product
    size: jax.Array  # the rows that an outer product contracts
    alone: Any = 0  # 1 if the other block of a pair has other columns

    def part(self, index: jax.Array, rows: jax.Array | int) -> "Tile":
        """One of the equal parts that the tile's rows are cut into."""
        top = index * rows
        low, high = (lax.min(lax.max(bound - top, 0), rows) for bound in (self.low, self.high))
        return self._replace(row=self.row + top, low=low, high=high)

    @property
    def real(self) -> jax.Array:
        return self.high > self.low


class Tiling(NamedTuple):
    """How the result is cut up. Tiles are started in the order of their numbers."""

    columns: int  # of each of b's parts
    width: int  # A tile has so many of them.
    paired: bool  # Two blocks share a tile of twice the height, and so its loads of b.
    most: int
    total: Callable[[Any], jax.Array]  # (refs)
    tile: Callable[[Any, jax.Array], Tile]  # (refs, number)


class Stage(NamedTuple):
    """A place in the ring of shared memory."""

    a: Ref
    b: Sequence[Ref]
    barrier: Ref  # Copies into the stage arrive here.
    shared: jax.Array | None = None  # In a pair, whether both blocks want this b.
    scales: Sequence[Ref] = ()  # With FP8: of a's rows, and of b's two blocks.
    spare: Sequence[Ref] = ()  # With FP8: a and b as three 16-bit buffers, for an epilogue.

    def load_b(self, block: Ref, part: int = 0) -> None:
        """If they share it, the blocks of a pair load half of it each, into both."""
        copy = functools.partial(plgpu.copy_gmem_to_smem, block, self.b[part], self.barrier)
        if self.shared is None:
            copy()
        else:
            lax.cond(self.shared, lambda: copy(collective_axes="pair"), copy)


class Piece(NamedTuple):
    """Some columns of half a finished tile."""

    half: jax.Array
    tile: Tile  # that half
    column: jax.Array
    values: Sequence[jax.Array]  # for each part
    stage: Stage | None  # what `Epilogue.load` filled
    release: Callable[[], None]  # Frees the piece before's stage, once its stores have read it.


class Epilogue(NamedTuple):
    """What becomes of finished tiles."""

    outputs: Mapping[str, jax.ShapeDtypeStruct | jax.Array]  # An array is changed in place.
    scratch: Mapping[str, Any]
    scratch_bytes: int
    columns: int  # of a piece
    run: Callable[[Any, Piece, Any], Any]  # (refs, piece, state) -> state
    start: Callable[[Any, Tile], Any] = lambda refs, tile: ()  # a tile's first state
    # It runs between the next tile's steps, and not before them. That leaves it few registers.
    deferred: bool = False
    wide: bool = False  # It takes float32 values, and not the operands' dtype.
    # (refs, tile, column, stage) starts one copy for each of `loads`, into a stage for the piece.
    load: Callable[[Any, Tile, jax.Array, Stage], None] | None = None
    loads: int = 0


class Problem(NamedTuple):
    name: str
    inputs: Mapping[str, jax.Array]
    dtype: jnp.dtype  # of the operands
    tiling: Tiling
    # (refs, tile, step, stage) starts a step's copies: one for each of b's parts, and one for a.
    load: Callable[[Any, Tile, jax.Array, Stage], None]
    epilogue: Epilogue
    parts: int = 1
    a_transposed: bool = False  # Its rows are contracted, as in an outer product.
    b_transposed: bool = False
    # `load` leaves a out. Its rows are those of the input `tokens` that the input `index` names.
    gathers: bool = False
    last_steps: int = 0  # In so many, `load` copies a even so. In the others it arrives instead.

    @property
    def scaled(self) -> bool:
        """With FP8, b is two blocks wide in all, and `load` copies the stage's scales too."""
        return self.dtype.itemsize == 1

    @property
    def depth(self) -> int:
        return BLOCK if self.scaled else DEPTH

    @property
    def pieces(self) -> int:
        return self.tiling.width // self.epilogue.columns

    def windows(self, tile: Tile) -> tuple[jax.Array, jax.Array]:
        """The first run of the index that a tile gathers by, and its number of windows."""
        if self.a_transposed:
            return lax.div(tile.left, DEPTH), ceil_div(tile.steps, WINDOW)
        return lax.div(tile.row, HALF), jnp.int32(1)


def ceil_div(a: jax.Array, b: jax.Array | int) -> jax.Array:
    return lax.div(a + (b - 1), b)


def remainder(count: jax.Array, length: int) -> jax.Array:
    """Of a count that is not negative."""
    return lax.rem(count, length) if length & (length - 1) else lax.bitwise_and(count, length - 1)
