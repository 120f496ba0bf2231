"""Choosing between the GPU's products, which read matrices where they lie in their stacks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.matrices import Dense, as_matrix
from pallas_kernels.product import mosaic_row, mosaic_rows

MOST_ROWS = 128


def suits(rows: int, matrix: Dense) -> bool:
    return mosaic_row.suits(matrix) if rows == 1 else 0 < rows <= MOST_ROWS and mosaic_rows.suits(matrix)


def products(
    xs: Sequence[Float[Array, "k rows n"]], homes: Sequence[Home], backend: Mosaic
) -> list[Float[Array, "k rows m"]]:
    """`x @ matrix.T` for each, in one launch. Each home names k layers, and one row may serve them all."""
    homes = [
        Home(jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:]), as_matrix(h.stack)), h.layer) for h in homes
    ]
    if xs[0].shape[1] > 1:
        return mosaic_rows.rows_products(xs, [Home(home.stack.values, home.layer) for home in homes], backend)
    rows = [x[0, 0] if len(x) == 1 else Home(x[:, 0], jnp.arange(len(x))) for x in xs]
    return [y[:, None] for y in mosaic_row.row_products(list(map(mosaic_row.Product, homes, rows)), backend)]
