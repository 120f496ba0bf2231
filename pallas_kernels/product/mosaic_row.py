"""Products of one row in Pallas Mosaic GPU, with the element-wise work before and after them.

They are bound by memory, and small enough that launches count. Each block asks for a few rows of one
matrix, and works out the whole input for itself while they arrive.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.tree_util import Partial
from jaxtyping import Array

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.matrices import BlockScaled, Dense, Packed
from pallas_kernels.mosaic import COLUMNS, ROWS, Tiles, launch, located, prefetch, share_out, store
from pallas_kernels.product.mosaic_codes import at_home, members, widened

_TILE = 16384  # The weights that a block has in flight.
_PACKED_TILE = 65536  # More would not fit its registers.
_WIDEST = 16384


class Product(NamedTuple):
    """`after(matrix @ x())`. The functions' leaves are float32 vectors, or the homes of those."""

    matrix: Any
    """The home of a matrix that suits."""
    x: Array | Home | Partial
    """A function can use sums of its vectors. One of its leaves may be a list of vectors, as a matrix."""
    after: Partial | None = None
    """It is element-wise, and its vectors are as long as the output."""


def suits(matrix: Dense) -> bool:
    """It is in bfloat16, in int8 with a scale a row, or in int4."""
    outputs, inputs = matrix.shape[-2:]
    if isinstance(matrix, Packed):
        held = (
            matrix.scales.shape[-1] % 8 == 0
            and outputs % 16 == 0
            and _height(matrix) * inputs <= _PACKED_TILE
        )
    else:
        held = matrix.block == (1, inputs) if isinstance(matrix, BlockScaled) else type(matrix) is Dense
    return held and matrix.dtype == jnp.bfloat16 and fits(outputs, inputs)


def fits(outputs: int, inputs: int) -> bool:
    return outputs % 2 == 0 and inputs % 256 == 0 and inputs <= _WIDEST


def row_products(products: Sequence[Product], backend: Mosaic) -> list[Array]:
    """One launch for all. Where a home names k layers there are k outputs `[k, m]`, and else `[1, m]`."""
    count = max(jnp.size(p.matrix.layer) for p in products)
    shapes = [p.matrix.stack.shape[1:] for p in products]
    heights = [_height(p.matrix.stack) for p in products]
    shares_memory = any(isinstance(p.matrix.stack, Packed) for p in products)
    products = [p._replace(matrix=at_home(p.matrix, backend)) for p in products]
    blocks = [m // height for (m, _), height in zip(shapes, heights, strict=True)]

    def each_block(work: Any, given: Sequence[Product], outputs: Sequence[Any]) -> None:
        def job(p: Any, y: Any, height: Any, part: Any) -> None:
            work(located(p, lax.axis_index("each")), y, pl.ds(part * height, height))

        share_out(
            "block", [(n, partial(job, *x)) for n, *x in zip(blocks, given, outputs, heights, strict=True)]
        )

    def ahead(given: Sequence[Product]) -> None:
        each_block(lambda p, _, mine: prefetch(p.matrix.values.at[mine]), given, given)

    def row_product(given: Sequence[Product], outputs: Sequence[Any]) -> None:
        each_block(partial(_some_outputs, backend), given, outputs)

    outputs = [jax.ShapeDtypeStruct((count, m), jnp.float32) for m, _ in shapes]
    found: list[Array] = launch(
        row_product,
        products,
        outputs,
        backend,
        ahead=ahead,
        barriers=shares_memory,
        each=count,
        block=sum(blocks),
    )
    return found


def _height(matrix: Dense) -> int:
    """The outputs of one block."""
    outputs, inputs = matrix.shape[-2:]
    if isinstance(matrix, Packed):
        return 8 if inputs > 4096 and matrix.scales.shape[-1] % 16 == 0 else 16
    return math.gcd(outputs, 1 << max(_TILE // inputs, 2).bit_length() - 1, 16)


def _some_outputs(backend: Mosaic, p: Any, y: Any, mine: Any) -> None:
    matrix, packed = p.matrix, isinstance(p.matrix, Packed)
    line = Tiles.of(128, math.gcd((matrix.columns if packed else matrix.values).shape[-1] // 128, 8))

    def whole(ref: Any) -> Any:
        return line.load(ref, COLUMNS) if ref.ndim == 1 else [whole(ref.at[i]) for i in range(ref.shape[0])]

    def row() -> Any:
        x = jax.tree.map(whole, p.x)
        return x() if callable(x) else x

    tiles = _across_groups(matrix.scales.shape[1]) if packed else line
    after = jax.tree.map(lambda ref: tiles.load(ref.at[mine], ROWS), p.after)
    if packed:
        sums = _packed_sums(tiles, matrix, mine, lambda: row() * whole(matrix.columns), backend)
    else:
        codes = tiles.load(matrix.values.at[mine])
        scale = tiles.load(matrix.scales.at[mine, 0], ROWS) if isinstance(matrix, BlockScaled) else 1
        sums = tiles.times(widened(codes), row()) * scale
    store(y.at[lax.axis_index("each"), mine], after(sums) if after else sums)


def _across_groups(groups: int) -> Tiles:
    lanes = math.gcd(groups, 16)
    return Tiles.of(lanes, math.gcd(groups // lanes, 4))


def _packed_sums(tiles: Tiles, matrix: Any, mine: Any, row: Callable[[], Array], backend: Mosaic) -> Array:
    """A thread has the same word of several groups, so the inputs are first put in order of member."""
    groups, size = matrix.scales.shape[1], matrix.columns.shape[0] // matrix.scales.shape[1]
    words = [tiles.load(matrix.values.at[mine, pl.ds(i * groups, groups)]) for i in range(size // 8)]
    scales = tiles.load(matrix.scales.at[mine])

    def run(shared: Any) -> Array:
        x = row().astype(jnp.bfloat16).astype(jnp.float32)
        if backend == "interpret":  # It cannot reshape a reference.
            inputs = list(x.reshape(groups, size).T)
        else:
            in_order, by_member = shared.at[: len(x)], shared.reshape(size, -1).at[:, :groups]
            store(in_order, x)
            store(by_member.T, Tiles.of(16, 1).load(in_order.reshape(groups, size)))
            inputs = [tiles.load(by_member.at[i], COLUMNS) for i in range(size)]
        pairs = zip(chain.from_iterable(map(members, words)), inputs, strict=True)
        terms = (codes * tiles.spread(x, COLUMNS, codes.shape) for codes, x in pairs)
        return (reduce(jnp.add, terms) * scales.astype(jnp.float32)).sum(COLUMNS)

    # The spare columns keep the members of a group in different banks.
    sums: Array = pl.run_scoped(run, plgpu.SMEM(((groups + 4) * size,), jnp.float32))
    return sums
