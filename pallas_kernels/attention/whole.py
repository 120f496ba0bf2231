"""Attention of whole sequences to themselves, for training. It has no cache, and its memory is linear."""

from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.plain import mix, within
from pallas_kernels.blocks import in_blocks

Span = tuple[Int[Array, "b t"], Int[Array, "b t"]]
_BANDS, _FEWEST, _MOST = 4, 128, 256  # A band's queries skip the keys after it. The others bound a block.


def attend_whole(
    queries: Float[Array, "b t heads k"],
    keys: Float[Array, "b t h k"],
    values: Float[Array, "b t h k"],
    spans: Sequence[Span],
) -> Float[Array, "b t heads k"]:
    """Each query reads the tokens from `first` to `last` of each of its spans, and none after itself."""
    (batch, length, _, size), keys, values = queries.shape, keys.swapaxes(1, 2), values.swapaxes(1, 2)

    def some(keys: Array, values: Array, queries: Array, spans: Sequence[Span]) -> Array:
        q = queries.reshape(batch, queries.shape[1], keys.shape[1], -1, size).swapaxes(1, 2)
        visible = reduce(
            jnp.logical_or,
            (within(keys.shape[2], *(x.repeat(q.shape[3], 1) for x in span)) for span in spans),
        )
        y = mix(q.reshape(*q.shape[:2], -1, size) * size**-0.5, keys, values, visible)
        return y.reshape(q.shape).swapaxes(1, 2).reshape(queries.shape)

    def band(start: int, end: int) -> Array:
        own = jax.tree.map(lambda x: x[:, start:end], (queries, spans))
        return in_blocks(partial(some, keys[:, :, :end], values[:, :, :end]), _MOST, *own)

    height = max(-(-length // _BANDS), _FEWEST)
    return jnp.concatenate([band(at, at + height) for at in range(0, length, height)], 1)
