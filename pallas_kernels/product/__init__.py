"""The product of float32 activations with a matrix, however that is held."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend, Mosaic, is_mosaic
from pallas_kernels.home import Home
from pallas_kernels.matrices import BlockScaled, ByInput, Dense, Packed, as_matrix
from pallas_kernels.product.plain import matmul_plain
from pallas_kernels.product.quantised import matmul_quantised
from pallas_kernels.rules import on_cpu, standing_in


@partial(jax.jit, static_argnames="backend")
def matmul(
    x: Float[Array, "*rows n"],
    matrix: Dense | Float[Array, "m n"],
    home: Home | None = None,
    *,
    backend: Backend = "xla",
) -> Float[Array, "*rows m"]:
    """`x @ matrix.T`, with `x` rounded to the matrix's precision and the sum kept in float32.

    The kernels need the matrix's `home`, and leave the matrices that do not suit them to plain JAX.
    """
    if is_mosaic(backend):
        y: Array = matmuls([x], [matrix], [home], backend=backend)[0]
        return y
    matrix, form = as_matrix(matrix), _plain
    if backend == "numba" and isinstance(matrix, Packed):
        from pallas_kernels.product.numba_int4 import matmul_int4, suits

        if suits(x.size // x.shape[-1], matrix):
            form = standing_in(on_cpu(matmul_int4, _plain), _plain)
    elif backend == "numba" and matrix.values.dtype == jnp.bfloat16 and x.shape[-1] % 32 == 0:
        form = standing_in(on_cpu(_numba, _plain), _plain)
    return form(x.reshape(-1, x.shape[-1]), matrix, home).reshape(*x.shape[:-1], -1)


@partial(jax.jit, static_argnames="backend")
def matmuls(
    xs: Sequence[Array], matrices: Sequence[Dense | Array], homes: Sequence[Home], *, backend: Mosaic
) -> list[Array]:
    """`matmul` for each, over the same rows. Those that suit the GPU kernels share one launch."""
    from pallas_kernels.product import mosaic

    def plain(xs: Sequence[Array], matrices: Sequence[Dense], _: Sequence[Home]) -> list[Array]:
        return list(map(matmul, xs, matrices))

    def fast(xs: Sequence[Array], matrices: Sequence[Dense], homes: Sequence[Home]) -> list[Array]:
        rows = [x.reshape(1, -1, x.shape[-1]) for x in xs]
        ys = plain(xs, matrices, homes)  # XLA drops those that the kernel replaces.
        if suited := [i for i, matrix in enumerate(matrices) if mosaic.suits(rows[0].shape[1], matrix)]:
            found = mosaic.products([rows[i] for i in suited], [homes[i] for i in suited], backend)
            for i, y in zip(suited, found, strict=True):
                ys[i] = y.reshape(ys[i].shape)
        return ys

    return standing_in(fast, plain)(xs, list(map(as_matrix, matrices)), homes)


def matmul_by_head(
    x: Float[Array, "*rows h n"], matrices: Float[Array, "h m n"]
) -> Float[Array, "*rows h m"]:
    """`matmul`, with a matrix for each head."""
    y = jax.vmap(matmul_plain, (1, 0), 1)(x.reshape(-1, *x.shape[-2:]), matrices)
    return y.reshape(*x.shape[:-1], -1)


def _plain(rows: Array, matrix: Dense, home: Home | None, /) -> Array:
    if isinstance(matrix, BlockScaled | Packed):
        return matmul_quantised(rows, matrix)
    return matmul_plain(rows, matrix.array(), streams=not isinstance(matrix, ByInput))


def _numba(rows: Array, matrix: Dense, home: Home) -> Array:
    from pallas_kernels.product.numba_cpu import matmul_numba

    return matmul_numba(rows, as_matrix(home.stack).values, home.layer, isinstance(matrix, ByInput))
