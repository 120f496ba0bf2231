"""The product in plain JAX."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import ml_dtypes
from jax import lax
from jaxtyping import Array, Float


def matmul_plain(
    x: Float[Array, "rows n"], matrix: Float[Array, "m n"], *, streams: bool = True
) -> Float[Array, "rows m"]:
    """`streams` says that the matrix lies in memory row by row, and is not a transpose.

    The inputs may have several axes, in both. Joining them would gather a matrix that a mesh divides.
    """
    product = _one_row if len(x) == 1 and x.ndim == 2 and streams else _dot
    if matrix.dtype != jnp.float16:
        return product(x, matrix)
    # float16 ends at 65,504. Scaling a row by a power of two brings it in range and loses nothing.
    _, exponent = jnp.frexp(lax.stop_gradient(jnp.abs(x).max(range(1, x.ndim), keepdims=True)))
    scale = jnp.ldexp(1.0, jnp.maximum(exponent - 15, 0)).astype(x.dtype)
    return product(x / scale, matrix) * scale.reshape(-1, 1)


def _dot(x: Float[Array, "rows n"], matrix: Float[Array, "m n"]) -> Float[Array, "rows m"]:
    """float32 means float32: GPUs and TPUs would otherwise round it."""
    return lax.dot_general(
        x.astype(matrix.dtype),
        matrix,
        dimension_numbers=((tuple(range(1, x.ndim)),) * 2, ((), ())),
        precision="highest" if matrix.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )


def _one_row(x: Float[Array, "1 n"], matrix: Float[Array, "m n"]) -> Float[Array, "1 m"]:
    """A sum of products reads the matrix where it lies. For a dot, a CPU repacks it and a GPU may copy it."""

    def summed(x: Array, matrix: Array, fence: Callable[[Array], Array] = lambda x: x) -> Array:
        kind = ml_dtypes.finfo(matrix.dtype)
        row = fence(lax.reduce_precision(x[0], kind.nexp, kind.nmant))
        return fence((matrix.astype(jnp.float32) * row).sum(-1))[None]

    # Without barriers, a CPU fuses whatever made `x` into the loop and redoes it for every weight.
    fenced = partial(summed, fence=lax.optimization_barrier)
    y: Array = lax.platform_dependent(x, matrix, cpu=fenced, cuda=summed, default=_dot)
    return y
