"""One token's step of the recurrence in Pallas Mosaic GPU, with all the work that stays within a head."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.mosaic import COLUMNS, ROWS, Tiles, launch, located, prefetch, store
from pallas_kernels.recurrence.mosaic_gpu import step
from pallas_kernels.recurrence.reference import Terms

_BAND = 64  # The rows of a state that are in registers at once.


def suits(size: int, ranks: Sequence[int] = ()) -> bool:
    return size in (64, 128) and all(rank % 32 == 0 and rank <= 512 for rank in ranks)


def head_step(
    work: Partial,
    thin: Sequence[tuple[Any, Float[Array, " rank"]]],
    state: Home,
    real: Bool[Array, " b"],
    backend: Mosaic,
) -> tuple[Float[Array, "b d"], Array]:
    """`work(products, wkv)` for each head of each sequence, and the stack of states after it.

    The leaves of `work` are float32 vectors `[d]`, or their homes, and it sees one head's part of each.
    A home may name a layer for each sequence, and a matrix stands for a list of vectors.
    `products` has the same part of `matrix @ x` for each matrix's home and `x` in `thin`. It must call
    `wkv(terms)` once, which gives the head's output and, if the token is `real`, updates its state.
    """
    _, batch, heads, size, _ = state.stack.shape
    tiles, narrow = Tiles.of(16, 4), Tiles.of(4, 8)

    def mine() -> Any:
        return pl.ds(lax.axis_index("head") * size, size)

    def part(ref: Any) -> Any:
        return (
            tiles.load(ref.at[mine()], COLUMNS)
            if ref.ndim == 1
            else [part(ref.at[i]) for i in range(ref.shape[0])]
        )

    def ahead(given: Any) -> None:
        for matrix, _ in located(given[1]):
            prefetch(matrix.at[mine()])

    def head(given: Any, outputs: Any) -> None:
        (work, thin, layer, real), (y, states) = given, outputs
        row = lax.axis_index("row")
        held = located(Home(states, layer)).at[row, lax.axis_index("head")]
        bands = [pl.ds(at, _BAND) for at in range(0, size, _BAND)]
        first = tiles.load(held.at[bands[0]])
        work = jax.tree.map(part, located(work, row))
        sums = [narrow.times(narrow.load(w.at[mine()]), narrow.load(x, COLUMNS)) for w, x in located(thin)]

        def run(*shared: Any) -> None:
            values, reads, *spare = shared

            def wkv(terms: Terms) -> Array:
                store(values, terms.v)
                decay = jnp.exp(terms.g)
                for band in bands:
                    before = first if band is bands[0] else tiles.load(held.at[band])
                    after, read = step(
                        tiles, before, terms._replace(g=decay, v=tiles.load(values.at[band], ROWS))
                    )
                    pl.when(real[row] != 0)(partial(store, held.at[band], after))
                    store(reads.at[band], read)
                return tiles.load(reads, COLUMNS)

            for ref, x in zip(spare, sums, strict=True):
                store(ref, x)
            store(y.at[row, mine()], work([tiles.load(ref, COLUMNS) for ref in spare], wkv))

        pl.run_scoped(run, *[plgpu.SMEM((size,), jnp.float32)] * (len(thin) + 2))

    given = work, thin, jnp.ravel(state.layer).astype(jnp.int32), jnp.ravel(real).astype(jnp.int32)
    outputs = jax.ShapeDtypeStruct((batch, heads * size), jnp.float32), state.stack
    found: tuple[Array, Array] = launch(
        head, given, outputs, backend, ahead=ahead, barriers=True, row=batch, head=heads
    )
    return found
