"""Attention in Pallas Mosaic GPU: a running softmax over the entries that a tile of queries sees.

Where the queries give too few blocks, each takes a part of the entries, and XLA joins the parts.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention.plain import NO_SCORE, at_least_one
from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.mosaic import BLOCKS, COLUMNS, ROWS, TensorCores, launch, located, store

_QUERIES, _ENTRIES = 64, 32


def suits(keys: Array) -> bool:
    return keys.dtype.itemsize == 2 and keys.shape[-1] in (64, 128) and keys.shape[-2] % _ENTRIES == 0


def attend_mosaic(
    queries: Array, keys: Array, values: Array, layer: Array, first: Array, last: Array, *, backend: Mosaic
) -> Array:
    """`attend_reference`."""
    batch, heads, count, size = queries.shape
    spare, cores = -count % _QUERIES, TensorCores(keys.dtype, backend)
    tiles, most = (count + spare) // _QUERIES, keys.shape[3] // _ENTRIES
    parts = max(1, min(most // 4, BLOCKS // (batch * heads * tiles)))

    def attention(given: Any, outputs: Any) -> None:
        queries, keys, values, first, last, starts, ends = located(given)
        row, head, tile, part = (lax.axis_index(name) for name in ("row", "head", "tile", "part"))
        mine, scores_shape = pl.ds(tile * _QUERIES, _QUERIES), (_QUERIES, _ENTRIES)
        share = lax.div(ends[row, tile] - starts[row, tile] + parts - 1, parts)
        start = starts[row, tile] + part * share
        bounds = [cores.load(x.at[row, mine], ROWS) for x in (first, last)]

        def run(q: Any, shared: Any) -> None:
            q[...] = cores.load(queries.at[row, head, mine])  # Registers have no room for them.

            def include(i: Array, k: Any, v: Any, running: Any) -> Any:
                best, total, y = running
                low, high = (cores.spread(x - (start + i) * _ENTRIES, ROWS, scores_shape) for x in bounds)
                entry = cores.numbered(scores_shape, COLUMNS)
                scores = cores.add_product(cores.full(scores_shape, 0), cores.left(q), k, transposed=True)
                scores = jnp.where((low <= entry) & (entry <= high), scores, -jnp.inf)
                top = jnp.maximum(best, scores.max(COLUMNS))
                weights, kept = jnp.exp(scores - cores.spread(top, ROWS, scores_shape)), jnp.exp(best - top)
                shared[...] = weights.astype(shared.dtype)  # Mosaic cannot cast a sum's layout to a factor's.
                y = cores.add_product(y * cores.spread(kept, ROWS, y.shape), cores.left(shared), v)
                return top, total * kept + weights.sum(COLUMNS), y

            nothing = (
                *(cores.full((_QUERIES,), x, ROWS) for x in (NO_SCORE, 0)),
                cores.full((_QUERIES, size), 0),
            )
            spec = plgpu.BlockSpec((_ENTRIES, size), lambda i: (start + i, 0))
            sources = ((x.at[row, head], spec) for x in (keys, values))
            found = cores.pipeline(include, nothing, jnp.clip(ends[row, tile] - start, 0, share), 3, *sources)
            for ref, x in zip(outputs, found, strict=True):
                store(ref.at[part, row, head, mine], x)

        pl.run_scoped(run, *(plgpu.SMEM(s, keys.dtype) for s in ((_QUERIES, size), scores_shape)))

    def padded(x: Array, axis: int, value: int) -> Array:
        return jnp.pad(x, [(0, spare * (i == axis)) for i in range(x.ndim)], constant_values=value)

    first, last = padded(first, 1, keys.shape[3]), padded(last, 1, -1)
    starts = jnp.clip(first.reshape(batch, tiles, -1).min(-1) // _ENTRIES, 0, most)
    ends = jnp.clip(last.reshape(batch, tiles, -1).max(-1) // _ENTRIES + 1, starts, most)
    given = (
        padded(queries, 2, 0).astype(keys.dtype),
        Home(keys, layer),
        Home(values, layer),
        first,
        last,
        starts,
        ends,
    )
    shape = parts, batch, heads, count + spare
    outputs = [jax.ShapeDtypeStruct(s, jnp.float32) for s in (shape, shape, (*shape, size))]
    found = launch(
        attention, given, outputs, backend, tensor_cores=True, row=batch, head=heads, tile=tiles, part=parts
    )
    best, total, y = (x[:, :, :, :count] for x in found)
    kept = jnp.exp(best - best.max(0))
    joined: Array = (y * (kept / at_least_one((kept * total).sum(0)))[..., None]).sum(0)
    return joined
