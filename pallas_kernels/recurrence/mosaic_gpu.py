"""The recurrence in Pallas Mosaic GPU.

The rows of a state do not depend on each other. A block keeps some in registers for the whole
sequence, and loads the next steps' vectors while it computes these.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.mosaic import COLUMNS, ROWS, Tiles, launch, store
from pallas_kernels.recurrence.reference import Terms, with_resets


def axes_of(terms: Terms) -> Terms:
    """The axis of the state along which each vector runs."""
    axes: Terms = jax.tree.map(lambda _: COLUMNS, terms)._replace(v=ROWS)
    return axes


def step(tiles: Tiles, s: Array, vectors: Terms) -> tuple[Array, Array]:
    """Some rows of a state after one token, and their outputs. Here `g` is the decay, not its logarithm."""
    r, decay, k, v, a, b = jax.tree.map(
        lambda x, along: tiles.spread(x, along, s.shape), vectors, axes_of(vectors)
    )
    after = s * decay + v * k
    if a is None:
        return after, (s * r).sum(COLUMNS)
    after += tiles.spread((s * a).sum(COLUMNS), ROWS, s.shape) * b
    return after, (after * r).sum(COLUMNS)


def wkv_mosaic(terms: Terms, home: Home, resets: Array | None, *, backend: Mosaic) -> tuple[Array, Array]:
    """`wkv_reference`, in place. It returns the whole stack."""
    batch, length, heads, size = terms.r.shape
    if size not in (64, 128):
        raise ValueError("The Pallas kernel serves heads of size 64 and 128.")
    # Few heads need many small blocks, which wait for memory. Many are bound by the shuffles in each sum.
    few = length == 1 or batch * heads <= 64
    rows, lanes, ahead = (16, 16, min(length, 256 // size)) if few else (4096 // size, size // 8, 1)
    tiles, padded, axes = Tiles.of(lanes, 4), length + -length % ahead, axes_of(terms)

    def recurrence(given: tuple[Terms, Any], outputs: tuple[Any, Any]) -> None:
        (inputs, layer), (y, states) = given, outputs
        row, head, part = (lax.axis_index(name) for name in ("row", "head", "part"))
        mine = pl.ds(part * rows, rows)

        def load(start: Any) -> list[Terms]:
            def vector(t: Any) -> Any:
                return lambda x, along: tiles.load(x.at[row, t, head, mine if along == ROWS else ...], along)

            return [jax.tree.map(vector(start + i), inputs, axes) for i in range(ahead)]

        def steps(turn: Any, carry: tuple[Array, list[Terms]]) -> tuple[Array, list[Terms]]:
            (s, loaded), start = carry, turn * ahead
            following = load(jnp.minimum(start + ahead, padded - ahead))
            for i, vectors in enumerate(loaded):
                s, read = step(tiles, s, vectors)
                store(y.at[row, start + i, head, mine], read)
            return s, following

        state = states.at[layer[0].astype(jnp.int32), row, head, mine]
        state[...], _ = lax.fori_loop(0, padded // ahead, steps, (tiles.load(state), load(0)))

    x = jax.tree.map(
        lambda x: jnp.pad(x, ((0, 0), (0, padded - length), (0, 0), (0, 0))), with_resets(terms, resets)
    )
    given = x._replace(g=jnp.exp(x.g)), jnp.reshape(home.layer, 1)
    outputs = jax.ShapeDtypeStruct(x.v.shape, x.v.dtype), home.stack
    y, stack = launch(recurrence, given, outputs, backend, row=batch, head=heads, part=size // rows)
    return y[:, :length], stack
