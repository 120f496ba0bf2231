"""`remix` in Pallas Mosaic GPU. Every thread balances its token's small matrix for itself, in scalars."""

import math
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.backends import Mosaic
from pallas_kernels.mosaic import COLUMNS, Tiles, launch, store

Matrix = list[list[Array]]


def remix_mosaic(
    x: Array, scores: Array, writes: Array, y: Array, *, rounds: int, eps: float, backend: Mosaic
) -> Array:
    *rows, n, width = x.shape
    tiles, piece = Tiles.of(128, 4), math.gcd(width, 2048)

    def balanced(c: Matrix, eps: float = eps) -> Matrix:
        """Its rows, which become columns."""
        scales = [1 / (reduce(jnp.add, row) + eps) for row in c]
        return [[row[j] * scale for row, scale in zip(c, scales, strict=True)] for j in range(n)]

    def remix(given: Any, out: Any) -> None:
        (x, scores, writes, y), token = given, lax.axis_index("token")
        mine = pl.ds(lax.axis_index("part") * piece, piece)
        vectors = [
            tiles.load(ref, COLUMNS) for ref in (*(x.at[token, i, mine] for i in range(n)), y.at[token, mine])
        ]
        c = [[scores[token, i * n + j] for j in range(n)] for i in range(n)]
        c = balanced([[jnp.exp(score - reduce(jnp.maximum, row)) for score in row] for row in c], 0)
        c = balanced(jax.tree.map(lambda share: share + eps, c))
        c = lax.fori_loop(1, rounds, lambda _, c: balanced(balanced(c)), c)
        for j in range(n):
            shares = [*(row[j] for row in c), writes[token, j]]
            store(out.at[token, j, mine], reduce(jnp.add, map(jnp.multiply, shares, vectors)))

    given = [z.reshape(-1, *z.shape[len(rows) :]) for z in (x, scores, writes, y)]
    out = jax.ShapeDtypeStruct(given[0].shape, x.dtype)
    mixed: Array = launch(remix, given, out, backend, part=width // piece, token=math.prod(rows))
    return mixed.reshape(x.shape)
