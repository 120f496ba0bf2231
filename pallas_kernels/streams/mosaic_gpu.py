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
    x: Array,
    scores: Array,
    writes: Array,
    y: Array,
    from_y: Any,
    from_all: Any,
    *,
    rounds: int,
    eps: float,
    backend: Mosaic,
) -> Array:
    *rows, n, width = x.shape
    tiles, piece = Tiles.of(128, 4), math.gcd(width, 2048)

    def ablated(vectors: list[Array], refs: list[Any], removed: Any, mine: Any) -> list[Array]:
        """These pieces of whole vectors, less the wholes' components. Mixing is linear, so it may follow."""
        directions, scale = removed

        def remove(i: Array, vectors: list[Array]) -> list[Array]:
            def along(ref: Any) -> Array:
                parts = (pl.ds(at, piece) for at in range(0, width, piece))
                terms = (
                    tiles.load(ref.at[at], COLUMNS) * tiles.load(directions.at[i, at], COLUMNS)
                    for at in parts
                )
                amount: Array = scale[0] * reduce(jnp.add, terms).sum()
                return amount

            own = tiles.load(directions.at[i, mine], COLUMNS)
            return [vector - along(ref) * own for vector, ref in zip(vectors, refs, strict=True)]

        found: list[Array] = lax.fori_loop(0, directions.shape[0], remove, vectors)
        return found

    def balanced(c: Matrix, eps: float = eps) -> Matrix:
        """Its rows, which become columns."""
        scales = [1 / (reduce(jnp.add, row) + eps) for row in c]
        return [[row[j] * scale for row, scale in zip(c, scales, strict=True)] for j in range(n)]

    def remix(given: Any, out: Any) -> None:
        (x, scores, writes, y, removed), token = given, lax.axis_index("token")
        mine, refs = (
            pl.ds(lax.axis_index("part") * piece, piece),
            [*(x.at[token, i] for i in range(n)), y.at[token]],
        )
        vectors = [tiles.load(ref.at[mine], COLUMNS) for ref in refs]
        if removed:
            vectors[first:] = ablated(vectors[first:], refs[first:], removed, mine)
        c = [[scores[token, i * n + j] for j in range(n)] for i in range(n)]
        c = balanced([[jnp.exp(score - reduce(jnp.maximum, row)) for score in row] for row in c], 0)
        c = balanced(jax.tree.map(lambda share: share + eps, c))
        c = lax.fori_loop(1, rounds, lambda _, c: balanced(balanced(c)), c)
        for j in range(n):
            shares = [*(row[j] for row in c), writes[token, j]]
            store(out.at[token, j, mine], reduce(jnp.add, map(jnp.multiply, shares, vectors)))

    given: Any = [z.reshape(-1, *z.shape[len(rows) :]) for z in (x, scores, writes, y)]
    first, removed = (n, from_y) if from_y else (0, from_all)
    given.append(removed and (removed[0], removed[1].reshape(1)))
    out = jax.ShapeDtypeStruct(given[0].shape, x.dtype)
    mixed: Array = launch(
        remix, given, out, backend, barriers=bool(removed), part=width // piece, token=math.prod(rows)
    )
    return mixed.reshape(x.shape)
