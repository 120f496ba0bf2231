"""One token's step of the recurrence in Pallas Mosaic GPU, with all the work that stays within a head."""

from collections.abc import Sequence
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


def suits(size: int, ranks: Sequence[int]) -> bool:
    return size == 64 and all(rank % 32 == 0 and rank <= 512 for rank in ranks)


def head_step(
    work: Partial,
    thin: Sequence[tuple[Any, Float[Array, " rank"]]],
    state: Home,
    real: Bool[Array, ""],
    backend: Mosaic,
) -> tuple[Float[Array, " d"], Array]:
    """`work(products, wkv)` for each head of one sequence, and the stack of states after it.

    The leaves of `work` are float32 vectors `[d]`, or their homes, and it sees one head's part of each.
    `products` has the same part of `matrix @ x` for each matrix's home and `x` in `thin`. It must call
    `wkv(terms)` once, which gives the head's output and, if the token is `real`, updates its state.
    """
    _, _, heads, size, _ = state.stack.shape
    tiles, narrow = Tiles.of(16, 4), Tiles.of(4, 8)

    def mine() -> Any:
        return pl.ds(lax.axis_index("head") * size, size)

    def ahead(given: Any) -> None:
        for matrix, _ in located(given[1]):
            prefetch(matrix.at[mine()])

    def head(given: Any, outputs: Any) -> None:
        (work, thin, layer, real), (y, states) = given, outputs
        held = located(Home(states, layer)).at[0, lax.axis_index("head")]
        before, work = (
            tiles.load(held),
            jax.tree.map(lambda x: tiles.load(x.at[mine()], COLUMNS), located(work)),
        )
        sums = [narrow.times(narrow.load(w.at[mine()]), narrow.load(x, COLUMNS)) for w, x in located(thin)]

        def run(*shared: Any) -> None:
            spare = list(shared)

            def turned(vectors: Sequence[Array], along: int) -> list[Array]:
                refs = [spare.pop() for _ in vectors]
                for ref, x in zip(refs, vectors, strict=True):
                    store(ref, x)
                return [tiles.load(ref, along) for ref in refs]

            def wkv(terms: Terms) -> Array:
                vectors = terms._replace(g=jnp.exp(terms.g), v=turned([terms.v], ROWS)[0])
                after, read = step(tiles, before, vectors)
                pl.when(real[0] != 0)(lambda: store(held, after))
                return turned([read], COLUMNS)[0]

            store(y.at[mine()], work(turned(sums, COLUMNS), wkv))

        pl.run_scoped(run, *[plgpu.SMEM((size,), jnp.float32)] * (len(thin) + 2))

    given = work, thin, jnp.ravel(state.layer).astype(jnp.int32), jnp.ravel(real).astype(jnp.int32)
    outputs = jax.ShapeDtypeStruct((heads * size,), jnp.float32), state.stack
    found: tuple[Array, Array] = launch(head, given, outputs, backend, ahead=ahead, barriers=True, head=heads)
    return found
