"""`head_peaks` in Pallas Mosaic GPU. A block sums up a tile of the vocabulary, and XLA joins the tiles."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.matrices import Dense
from pallas_kernels.mosaic import COLUMNS, ROWS, launch, located, store
from pallas_kernels.product.mosaic import stacked
from pallas_kernels.product.mosaic_rows import Pipeline
from pallas_kernels.product.mosaic_tiles import OUTPUTS, tiling_of


def suits(rows: int, head: Dense) -> bool:
    return tiling_of(head, rows) is not None


def peaks_mosaic(x: Float[Array, "rows d"], head: Home, bias: Array, backend: Mosaic) -> tuple[Array, Array]:
    line = Pipeline(x[None], stacked(head), backend)
    cores, shape = line.cores, (OUTPUTS, line.rows)

    def tile_peaks(given: Any, outputs: Any) -> None:
        ((x, matrix), bias), part = located(given), lax.axis_index("part")
        shifts = cores.spread(cores.load(bias.at[pl.ds(part * OUTPUTS, OUTPUTS)], ROWS), ROWS, shape)
        logits = line.sums(x.at[0], matrix, part, 0, line.steps)
        scores, top = logits + shifts, logits.max(ROWS)
        best, gaps = scores.max(ROWS), cores.spread(top, COLUMNS, shape) - logits
        places, odds = cores.numbered(shape, ROWS).astype(jnp.float32), jnp.exp(-gaps)
        place = jnp.where(scores == cores.spread(best, COLUMNS, shape), places, OUTPUTS - 1).min(ROWS)
        for ref, found in zip(
            outputs, (best, place, top, odds.sum(ROWS), (odds * gaps).sum(ROWS)), strict=True
        ):
            store(ref.at[part], found)

    outputs = [jax.ShapeDtypeStruct((line.parts, line.rows), jnp.float32)] * 5
    found = launch(tile_peaks, (line.inputs, bias), outputs, backend, tensor_cores=True, part=line.parts)
    best, place, top, total, weighted = (z[:, : len(x)] for z in found)
    tokens = place.astype(jnp.int32) + OUTPUTS * jnp.arange(line.parts, dtype=jnp.int32)[:, None]
    gaps = top.max(0) - top
    total, weighted = ((jnp.exp(-gaps) * z).sum(0) for z in (total, weighted + gaps * total))
    return jnp.where(best == best.max(0), tokens, len(bias) - 1).min(0), jnp.log(total) + weighted / total
