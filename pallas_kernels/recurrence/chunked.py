"""The recurrence as matrix products over chunks of tokens, for prefill and training.

Within a chunk let G be the running sum of `g`, and call `sum(x[t] z[s] exp(G[t] - G[s]))` the
pairing of x and z. An output is a read of the chunk's first state plus pairings times values.
Only the state passes from chunk to chunk. Axes c and s are steps within a chunk.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.recurrence.reference import Terms

CHUNK = 16
_LEAST_LOG_DECAY = -30.0  # Nothing survives it in float32, and less would swamp the running sum.

_dot = partial(jnp.matmul, precision="highest")


class Segments(NamedTuple):
    """What each step of a chunk sees, given the resets."""

    earlier: Bool[Array, "*b c s"]
    so_far: Bool[Array, "*b c s"]
    """The earlier steps and itself."""
    first: Bool[Array, "*b c 1"]
    """Steps that still see the incoming state."""
    last: Bool[Array, "*b c 1"]
    """Steps that the outgoing state still holds."""

    @classmethod
    def of(cls, starts: Bool[Array, "*b c 1"]) -> "Segments":
        segment, (step, other) = starts.cumsum(-2), _steps()
        together = segment == segment.mT
        return cls(
            together & (step > other),
            together & (step >= other),
            segment == 0,
            segment == segment[..., -1:, :],
        )


def wkv_chunked(
    terms: Terms, state: Float[Array, "b h v k"], resets: Bool[Array, "b t"] | None = None
) -> tuple[Float[Array, "b t h v"], Float[Array, "b h v k"]]:
    """`wkv_reference`, a chunk at a time. Its gradient stores one state per chunk."""
    batch, length, heads, size = terms.v.shape

    def cut(x: Array) -> Array:
        """[b, t, h, n] to [chunks, b, h, c, n]. Padding with zeros leaves the state as it is."""
        x = jnp.pad(x, ((0, 0), (0, -length % CHUNK), (0, 0), (0, 0)))
        return x.reshape(batch, -1, CHUNK, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    @partial(jax.checkpoint, prevent_cse=False)
    def chunk(state: Array, inputs: tuple[Terms, Array | None]) -> tuple[Array, Array]:
        x, starts = inputs
        return chunk_step(state, x, Segments.of(jnp.zeros((CHUNK, 1), bool) if starts is None else starts))

    starts = None if resets is None else resets[..., None, None]
    state, y = lax.scan(chunk, state, jax.tree.map(cut, (terms, starts)))
    return y.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, size)[:, :length], state


def chunk_step(
    state: Float[Array, "*b v k"], x: Terms, segments: Segments
) -> tuple[Float[Array, "*b v k"], Float[Array, "*b c v"]]:
    """The state after one chunk, and its outputs. The TPU's kernel runs this too."""
    x, (step, other) = x._replace(g=jnp.maximum(x.g, _LEAST_LOG_DECAY)), _steps()
    so_far = jnp.broadcast_to((step >= other).astype(x.g.dtype), (*x.g.shape[:-1], CHUNK))
    total = _dot(so_far, x.g)
    y, added = (_decaying if x.a is None else _low_rank)(x, total, state, segments)
    return state * (jnp.exp(total) * segments.first)[..., -1:, :] + added, y


def _steps() -> list[Int[Array, "c s"]]:
    return [lax.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), axis) for axis in (0, 1)]


def _decaying(x: Terms, total: Array, state: Array, segments: Segments) -> tuple[Array, Array]:
    """A chunk's outputs, and what it adds to the state. Any decay is safe: no exponent is positive."""
    before = total - x.g
    visible = segments.earlier.astype(total.dtype)[..., None] > 0
    gaps = jnp.where(visible, before[..., None, :] - total[..., None, :, :], -jnp.inf)
    pairs = (x.r[..., None, :] * x.k[..., None, :, :] * jnp.exp(gaps)).sum(-1)
    y = _dot(x.r * jnp.exp(before) * segments.first, state.mT) + _dot(pairs, x.v)
    return y, _dot(x.v.mT, x.k * jnp.exp(total[..., -1:, :] - total) * segments.last)


def _low_rank(x: Terms, total: Array, state: Array, segments: Segments) -> tuple[Array, Array]:
    """The same with `a` and `b`, whose reads `u = S a` solve a triangular system.

    The decay is bounded, so with G counted from the chunk's middle, `exp(-G)` is safe and all four
    pairings are one product.
    """
    assert x.a is not None and x.b is not None
    middle = total[..., CHUNK // 2 - 1 : CHUNK // 2, :]
    total -= middle
    queries = jnp.concatenate([x.a * jnp.exp(total - x.g), x.r * jnp.exp(total)], -2)
    keys = jnp.concatenate([x.b * jnp.exp(-total), x.k * jnp.exp(-total)], -2)
    visible = jnp.concatenate([segments.earlier, segments.so_far], -2)
    a_pairs, r_pairs = jnp.split(jnp.where(jnp.tile(visible, 2), _dot(queries, keys.mT), 0), 2, -2)
    reads = _dot(queries * jnp.exp(middle), state.mT) * jnp.tile(segments.first, (2, 1))
    (a_reads, r_reads), (ab, ak) = jnp.split(reads, 2, -2), jnp.split(a_pairs, 2, -1)
    values = jnp.concatenate([_dot(_inverse(ab), a_reads + _dot(ak, x.v)), x.v], -2)
    added = _dot(values.mT, keys * jnp.tile(segments.last, (2, 1))) * jnp.exp(total[..., -1:, :])
    return r_reads + _dot(r_pairs, values), added


def _inverse(lower: Float[Array, "*b c c"]) -> Float[Array, "*b c c"]:
    """`(I - lower)^-1` by substitution in blocks that double. Repeated squaring is not stable."""
    apart = jnp.bitwise_xor(*_steps())
    inverse: Array = (apart == 0) + lower * (apart == 1)
    for level in range(1, CHUNK.bit_length() - 1):
        inverse += _dot(_dot(inverse, lower * (apart >> level == 1)), inverse)
    return inverse
