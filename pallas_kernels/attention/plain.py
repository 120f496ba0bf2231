"""Attention in plain JAX. Axis n runs over the queries of one key head, and c over cache entries."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.maximum import row_max

NO_SCORE = -1e30


def attend_reference(
    queries: Float[Array, "b h n k"],
    keys: Float[Array, "stores b h c k"],
    values: Float[Array, "stores b h c k"],
    store: Int[Array, ""],
    first: Int[Array, "b n"],
    last: Int[Array, "b n"],
) -> Float[Array, "b h n k"]:
    """The definition: one softmax over the whole store."""
    return mix(queries, keys[store], values[store], within(keys.shape[3], first, last))


def mix(
    queries: Array, keys: Array, values: Array, visible: Bool[Array, "b 1 n c"]
) -> Float[Array, "b h n k"]:
    scores = _scores(queries, keys, visible)
    weights = jnp.exp(scores - _best(scores))
    return _dot("bhnc,bhck->bhnk", weights, values) / at_least_one(weights.sum(-1, keepdims=True))


def within(count: int, first: Int[Array, "b n"], last: Int[Array, "b n"]) -> Bool[Array, "b 1 n c"]:
    entries = jnp.arange(count, dtype=jnp.int32)
    return (first[:, None, :, None] <= entries) & (entries <= last[:, None, :, None])


def attend_by_blocks(
    queries: Array, keys: Array, values: Array, store: Array, first: Array, last: Array, *, size: int
) -> Array:
    """`attend_reference`, as a running softmax over only those blocks of entries that some query sees."""
    _, batch, heads, capacity, width = keys.shape
    if capacity <= size:
        return attend_reference(queries, keys, values, store, first, last)

    def include(block: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, total, y = running
        start = jnp.minimum(block * size, capacity - size)  # The last block may overlap the one before.
        corner, shape = (store, *[jnp.int32(0)] * 2, start, jnp.int32(0)), (1, batch, heads, size, width)
        k, v = (lax.dynamic_slice(x, corner, shape)[0] for x in (keys, values))
        scores = _scores(queries, k, within(size, jnp.maximum(first, block * size) - start, last - start))
        top = jnp.maximum(best, _best(scores))
        weights, kept = jnp.exp(scores - top), jnp.exp(best - top)
        return (
            top,
            total * kept + weights.sum(-1, keepdims=True),
            y * kept + _dot("bhnc,bhck->bhnk", weights, v),
        )

    zeros = jnp.zeros_like(queries[..., :1])
    nothing = (zeros + NO_SCORE, zeros, jnp.zeros_like(queries))
    _, total, y = lax.fori_loop(first.min() // size, last.max() // size + 1, include, nothing)
    result: Array = y / at_least_one(total)
    return result


def _best(scores: Array) -> Array:
    return jnp.maximum(row_max(scores), NO_SCORE)


def _scores(queries: Array, keys: Array, visible: Array) -> Float[Array, "b h n c"]:
    return jnp.where(visible, _dot("bhnk,bhck->bhnc", queries, keys), -jnp.inf)


def at_least_one(total: Array) -> Array:
    """The best entry weighs 1, so only a query that sees nothing has a smaller total."""
    return jnp.where(total > 0, total, 1)


def _dot(axes: str, x: Array, cached: Array) -> Array:
    precision = "highest" if cached.dtype == jnp.float32 else None
    return jnp.einsum(
        axes, x.astype(cached.dtype), cached, precision=precision, preferred_element_type=jnp.float32
    )
