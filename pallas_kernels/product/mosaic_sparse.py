"""The product of one row in Pallas Mosaic GPU that does not read the weights of inputs that are zero.

A block sums the weights of a few inputs, and XLA adds the blocks' sums.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.matrices import ByInput, Dense
from pallas_kernels.mosaic import COLUMNS, Tiles, launch, located, store

_INPUTS = 64


def suits(matrix: Dense) -> bool:
    return isinstance(matrix, ByInput) and matrix.dtype == jnp.bfloat16 and fits(*matrix.shape[-2:])


def fits(outputs: int, inputs: int) -> bool:
    return outputs % 256 == 0 and inputs % _INPUTS == 0


def sparse_product(x: Float[Array, " n"], home: Home, backend: Mosaic) -> Float[Array, " m"]:
    outputs, inputs = home.stack.shape[1:]
    piece = math.gcd(outputs, 1024)
    tiles = Tiles.of(128, piece // 128)

    def sparse(given: Any, sums: Any) -> None:
        (x, values), share = located(given), lax.axis_index("share")
        mine, total = pl.ds(lax.axis_index("piece") * piece, piece), tiles.full((piece,), 0, COLUMNS)
        for i in range(_INPUTS):
            factor = x[share * _INPUTS + i]
            # A branch would keep loads from overlapping. Zeros read one row, which stays in the cache.
            row = jnp.where(factor == 0, 0, share * _INPUTS + i)
            total += factor * tiles.load(values.at[row, mine], COLUMNS).astype(jnp.float32)
        store(sums.at[share, mine], total)

    given = lax.reduce_precision(x, 8, 7), Home(home.stack.values, home.layer)
    sums = jax.ShapeDtypeStruct((inputs // _INPUTS, outputs), jnp.float32)
    y: Array = launch(sparse, given, sums, backend, share=len(sums), piece=outputs // piece).sum(0)
    return y
