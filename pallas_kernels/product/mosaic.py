"""Choosing between the GPU's products, which read bfloat16 matrices where they lie in their stacks."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.product import mosaic_row, mosaic_rows

MOST_ROWS = 128


def suits(rows: int, matrix: Array) -> bool:
    kernel = mosaic_row if rows == 1 else mosaic_rows
    return matrix.dtype == jnp.bfloat16 and 0 < rows <= MOST_ROWS and kernel.suits(*matrix.shape[-2:])


def products(
    xs: Sequence[Float[Array, "k rows n"]], homes: Sequence[Home], backend: Mosaic
) -> list[Float[Array, "k rows m"]]:
    """`x @ matrix.T` for each, in one launch. Each home names k layers, and one row may serve them all."""
    homes = [Home(home.stack.reshape(-1, *home.stack.shape[-2:]), home.layer) for home in homes]
    if xs[0].shape[1] > 1:
        return mosaic_rows.rows_products(xs, homes, backend)
    rows = [x[0, 0] if len(x) == 1 else Home(x[:, 0], jnp.arange(len(x))) for x in xs]
    return [y[:, None] for y in mosaic_row.row_products(list(map(mosaic_row.Product, homes, rows)), backend)]
