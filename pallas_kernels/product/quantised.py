"""The product with a quantised matrix in plain JAX.

One row unpacks each weight as it multiplies it. For more, a CPU unpacks a few outputs at a time.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax.numpy as jnp
import ml_dtypes
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.matrices import BlockScaled, Packed
from pallas_kernels.product.plain import matmul_plain
from pallas_kernels.rules import on_cpu

Matrix = BlockScaled | Packed
Fence = Callable[[Array], Array]


def matmul_quantised(x: Float[Array, "rows n"], matrix: Matrix) -> Float[Array, "rows m"]:
    if isinstance(matrix, Packed):
        x = x * matrix.columns
    elif matrix.shape[1] % matrix.block[1]:
        return _unpacked(x, matrix)
    if len(x) > 1:
        return on_cpu(_in_bands, _unpacked)(x, matrix)
    # Without barriers, a CPU fuses whatever made `x` into the loop and redoes it for every weight.
    fenced = partial(_one_row, lax.optimization_barrier)
    y: Array = lax.platform_dependent(
        x, matrix, cpu=fenced, cuda=partial(_one_row, lambda x: x), default=_unpacked
    )
    return y


def _unpacked(x: Array, matrix: Matrix) -> Array:
    if isinstance(matrix, Packed):  # It is cheaper to put the inputs in the weights' order.
        return matmul_plain(_by_member(x, matrix), matrix.members(matrix.dtype))
    if matrix.block == (1, matrix.shape[1]):
        return matmul_plain(x, matrix.values.astype(matrix.dtype)) * matrix.scales.T
    return matmul_plain(x, matrix.array())


def _in_bands(x: Array, matrix: Matrix) -> Array:
    outputs, height = matrix.shape[0], 256 if len(x) <= 64 else 4096
    if outputs <= height or len(matrix.scales) < outputs:
        return _unpacked(x, matrix)

    def band(i: Array, y: Array) -> Array:
        start = jnp.minimum(i * height, outputs - height)  # The last may overlap the one before.
        return lax.dynamic_update_slice_in_dim(y, _unpacked(x, matrix.rows(start, height)), start, 1)

    y: Array = lax.fori_loop(0, -(-outputs // height), band, jnp.zeros((len(x), outputs), jnp.float32))
    return y


def _one_row(fence: Fence, x: Array, matrix: Matrix) -> Array:
    row, groups = lax.reduce_precision(x[0], 8, ml_dtypes.finfo(matrix.dtype).nmant), matrix.scales.shape[1]
    if isinstance(matrix, Packed):
        return fence(_packed_row(fence, _by_member(row, matrix), matrix))[None]
    values = matrix.values.reshape(matrix.shape[0], groups, -1)
    sums = fence((values.astype(jnp.float32) * fence(row).reshape(groups, -1)).sum(-1))
    return (sums * matrix.scales.repeat(matrix.block[0], 0)[: len(sums)]).sum(-1)[None]


def _packed_row(fence: Fence, x: Float[Array, "members groups"], matrix: Packed) -> Array:
    """A code is masked where it lies in its word, and its input makes up for the place."""
    places = [4 * (i % 8) % 28 for i in range(len(x))]  # The last would reach the sign.
    # XLA would fuse a transpose as a strided read, unless it is flattened first.
    inputs = fence((x * jnp.exp2(-jnp.array(places, jnp.float32))[:, None]).ravel()).reshape(x.shape)

    def term(i: int) -> Array:
        word = matrix.values[:, i // 8]
        return ((word >> 28 if i % 8 == 7 else word) & 15 << places[i]).astype(jnp.float32) * inputs[i]

    return (reduce(jnp.add, map(term, range(len(x))), fence(-8 * x.sum(0))) * matrix.scales).sum(-1)


def _by_member(x: Float[Array, "*rows n"], matrix: Packed) -> Float[Array, "*rows members groups"]:
    return x.reshape(*x.shape[:-1], matrix.scales.shape[1], -1).mT
