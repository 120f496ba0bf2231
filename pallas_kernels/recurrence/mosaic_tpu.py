"""The chunked recurrence in Pallas TPU. Some heads' states stay in the core's memory from chunk to chunk."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from pallas_kernels.recurrence.chunked import CHUNK, Segments, chunk_step
from pallas_kernels.recurrence.reference import Terms

_HEADS, _STEPS = 4, 128  # Of one block. With heads of 128, its buffers take 5 MiB.


def wkv_tpu(terms: Terms, state: Array, resets: Array | None, *, interpret: bool) -> tuple[Array, Array]:
    """`wkv_chunked`."""
    batch, length, heads, size = terms.r.shape
    some, steps = math.gcd(heads, _HEADS), min(_STEPS, length + -length % CHUNK)
    spare = -length % steps

    def recurrence(x: Any, segments: Any, before: Any, y: Any, state: Any) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            state[...] = before[...]

        def chunk(i: Array, _: None) -> None:
            at = pl.ds(pl.multiple_of(i * CHUNK, CHUNK), CHUNK)
            masks = jax.tree.map(lambda ref: ref[at] != 0, segments)
            state[...], y[:, at] = chunk_step(state[...], jax.tree.map(lambda ref: ref[:, at], x), masks)

        lax.fori_loop(0, steps // CHUNK, chunk, None)

    x = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, spare), (0, 0), (0, 0))).swapaxes(1, 2), terms)
    starts = jnp.pad(jnp.zeros((batch, length), bool) if resets is None else resets, ((0, 0), (0, spare)))
    segments = jax.tree.map(
        lambda mask: mask.reshape(batch, -1, mask.shape[-1]).astype(jnp.int32),
        Segments.of(starts.reshape(-1, CHUNK, 1)),
    )
    vectors = pl.BlockSpec((None, some, steps, size), lambda row, head, block: (row, head, block, 0))
    matrices = pl.BlockSpec((None, some, size, size), lambda row, head, block: (row, head, 0, 0))
    masks = jax.tree.map(
        lambda mask: pl.BlockSpec((None, steps, mask.shape[-1]), lambda row, head, block: (row, block, 0)),
        segments,
    )
    y, state = pl.pallas_call(
        recurrence,
        out_shape=[jax.ShapeDtypeStruct(z.shape, z.dtype) for z in (x.v, state)],
        grid=(batch, heads // some, (length + spare) // steps),
        in_specs=[jax.tree.map(lambda _: vectors, x), masks, matrices],
        out_specs=[vectors, matrices],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=pltpu.InterpretParams(detect_races=True) if interpret else False,
    )(x, segments, state)
    return y.swapaxes(1, 2)[:, :length], state
