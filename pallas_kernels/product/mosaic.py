"""Choosing between the GPU's products, which read matrices where they lie in their stacks."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.matrices import Dense, as_matrix
from pallas_kernels.product import mosaic_row, mosaic_sparse
from pallas_kernels.product.mosaic_rows import rows_products
from pallas_kernels.product.mosaic_tiles import tiling_of


def suits(rows: int, matrix: Dense) -> bool:
    alone = rows == 1 and mosaic_row.suits(matrix)
    return alone or tiling_of(matrix, rows) is not None


def products(
    xs: Sequence[Float[Array, "k rows n"]], homes: Sequence[Home], backend: Mosaic
) -> list[Float[Array, "k rows m"]]:
    """`x @ matrix.T` for each, with one launch for each kernel that serves them.

    Each home names k layers, and one `x` may serve them all.
    """
    homes = list(map(stacked, homes))
    kernels = [_kernel_for(x.shape[1], home.stack) for x, home in zip(xs, homes, strict=True)]
    found: dict[int, Array] = {}
    for kernel in dict.fromkeys(kernels):
        own = [i for i, chosen in enumerate(kernels) if chosen is kernel]
        found |= zip(own, kernel([xs[i] for i in own], [homes[i] for i in own], backend), strict=True)
    return [found[i] for i in range(len(xs))]


def stacked(home: Home) -> Home:
    """With one axis of layers, and a list of them."""
    matrix = as_matrix(home.stack)
    depth = len(matrix.shape) - 2
    return Home(jax.tree.map(lambda x: x.reshape(-1, *x.shape[depth:]), matrix), jnp.ravel(home.layer))


def _kernel_for(rows: int, matrix: Dense) -> Callable[..., list[Array]]:
    if rows == 1 and mosaic_sparse.suits(matrix):
        return _skipping_zeros
    return _one_row if rows == 1 and mosaic_row.suits(matrix) else _on_tensor_cores


def _skipping_zeros(xs: Sequence[Array], homes: Sequence[Home], backend: Mosaic) -> list[Array]:
    pairs = zip(xs, homes, strict=True)
    return [mosaic_sparse.sparse_product(x.ravel(), home, backend)[None, None] for x, home in pairs]


def _one_row(xs: Sequence[Array], homes: Sequence[Home], backend: Mosaic) -> list[Array]:
    rows = [x[0, 0] if len(x) == 1 else Home(x[:, 0], jnp.arange(len(x))) for x in xs]
    return [y[:, None] for y in mosaic_row.row_products(list(map(mosaic_row.Product, homes, rows)), backend)]


def _on_tensor_cores(xs: Sequence[Array], homes: Sequence[Home], backend: Mosaic) -> list[Array]:
    count = jnp.size(homes[0].layer)
    return rows_products([jnp.broadcast_to(x, (count, *x.shape[1:])) for x in xs], homes, backend)
