"""The matrix-state recurrence of RWKV-5, 6 and 7, and of KDA."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.recurrence.chunked import CHUNK, wkv_chunked
from pallas_kernels.recurrence.reference import Terms, wkv_reference
from pallas_kernels.rules import on_cpu, standing_in

__all__ = ["Backend", "Terms", "wkv"]

Backend = Literal["xla", "scan", "chunked", "numba", Mosaic]
Held = TypeVar("Held", Array, Home)


def wkv(
    terms: Terms,
    state: Held,
    *,
    mask: Bool[Array, "b t"] | None = None,
    resets: Bool[Array, "b t"] | None = None,
    backend: Backend = "xla",
) -> tuple[Float[Array, "b t h v"], Held]:
    """Run the recurrence that `Terms` defines; return each token's output and the last state.

    The state is `[b, h, v, k]`, or the `Home` of that. It passes unchanged where `mask` is false,
    and is zeroed before a step in `resets`.
    `"xla"` takes whichever of `"scan"` and `"chunked"` is faster. `"numba"` is the CPU kernel, and the
    rest are the GPU kernel.
    """
    if not isinstance(state, Home):
        y, home = wkv(terms, Home(state[None], 0), mask=mask, resets=resets, backend=backend)
        return y, home.stack[0]
    if mask is not None:
        terms = jax.tree.map(lambda x: jnp.where(mask[..., None, None], x, 0), terms)
    plain = wkv_chunked if terms.r.shape[1] >= CHUNK else wkv_reference
    match backend:
        case "scan":
            form = wkv_reference
        case "chunked":
            form = wkv_chunked
        case "xla":  # A CPU keeps the state in cache, so there chunks pay only in the gradient.
            form = standing_in(on_cpu(wkv_reference, plain), plain) if plain is wkv_chunked else plain
        case "numba":
            from pallas_kernels.recurrence.numba_cpu import wkv_numba

            form = standing_in(on_cpu(wkv_numba, plain), plain)
        case _:
            from pallas_kernels.recurrence.mosaic_gpu import wkv_mosaic

            kernel = partial(wkv_mosaic, backend=backend)
            y, stack = standing_in(kernel, partial(_copying, plain))(terms, state, resets)
            return y, Home(stack, state.layer)
    y, stack = _copying(form, terms, state, resets)
    return y, Home(stack, state.layer)


def _copying(form: Callable[..., Any], terms: Terms, home: Home, resets: Array | None) -> tuple[Array, Array]:
    y, state = form(terms, home.read(), resets)
    return y, home.written(state).stack
