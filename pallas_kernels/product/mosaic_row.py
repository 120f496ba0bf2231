"""Products of one row in Pallas Mosaic GPU, with the element-wise work before and after them.

They are bound by memory, and small enough that launches count. Each block asks for a few rows of one
matrix, and works out the whole input for itself while they arrive.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.tree_util import Partial
from jaxtyping import Array

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.matrices import BlockScaled, Dense
from pallas_kernels.mosaic import COLUMNS, ROWS, Tiles, launch, located, prefetch, share_out, store

_TILE = 16384  # The weights that a block has in flight.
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
    """It is in bfloat16, or in int8 with a scale a row."""
    outputs, inputs = matrix.shape[-2:]
    held = matrix.block == (1, inputs) if isinstance(matrix, BlockScaled) else type(matrix) is Dense
    return held and matrix.dtype == jnp.bfloat16 and fits(outputs, inputs)


def fits(outputs: int, inputs: int) -> bool:
    return outputs % 2 == 0 and inputs % 256 == 0 and inputs <= _WIDEST


def row_products(products: Sequence[Product], backend: Mosaic) -> list[Array]:
    """One launch for all. Where a home names k layers there are k outputs `[k, m]`, and else `[1, m]`."""
    count = max(jnp.size(p.matrix.layer) for p in products)
    shapes = [p.matrix.stack.shape[1:] for p in products]
    products = [p._replace(matrix=_leaves_at_home(p.matrix)) for p in products]
    heights = [math.gcd(m, 1 << max(_TILE // n, 2).bit_length() - 1, 16) for m, n in shapes]
    blocks = [m // height for (m, _), height in zip(shapes, heights, strict=True)]

    def each_block(work: Any, given: Sequence[Product], outputs: Sequence[Any]) -> None:
        def job(p: Any, y: Any, height: Any, part: Any) -> None:
            work(located(p, lax.axis_index("each")), y, pl.ds(part * height, height))

        share_out(
            "block", [(n, partial(job, *x)) for n, *x in zip(blocks, given, outputs, heights, strict=True)]
        )

    def ahead(given: Sequence[Product]) -> None:
        each_block(lambda p, _, mine: prefetch(p.matrix[0].at[mine]), given, given)

    def row_product(given: Sequence[Product], outputs: Sequence[Any]) -> None:
        each_block(_some_outputs, given, outputs)

    outputs = [jax.ShapeDtypeStruct((count, m), jnp.float32) for m, _ in shapes]
    found: list[Array] = launch(
        row_product, products, outputs, backend, ahead=ahead, each=count, block=sum(blocks)
    )
    return found


def _leaves_at_home(home: Home) -> list[Home]:
    values, *scales = jax.tree.leaves(home.stack)
    return [Home(stack, home.layer) for stack in (values, *(x[..., 0] for x in scales))]


def _some_outputs(p: Any, y: Any, mine: Any) -> None:
    values, *scales = p.matrix
    tiles = Tiles.of(128, math.gcd(values.shape[1] // 128, 8))

    def whole(ref: Any) -> Any:
        return tiles.load(ref, COLUMNS) if ref.ndim == 1 else [whole(ref.at[i]) for i in range(ref.shape[0])]

    weights, x = tiles.load(values.at[mine]), jax.tree.map(whole, p.x)
    after = jax.tree.map(lambda ref: tiles.load(ref.at[mine], ROWS), p.after)
    factors = [tiles.load(ref.at[mine], ROWS) for ref in scales]
    sums = reduce(jnp.multiply, factors, tiles.times(weights, x() if callable(x) else x))
    store(y.at[lax.axis_index("each"), mine], after(sums) if after else sums)
