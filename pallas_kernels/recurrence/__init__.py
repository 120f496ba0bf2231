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

Backend = Literal["xla", "scan", "chunked", "numba", "triton", "tpu", "interpret-tpu", Mosaic]
Held = TypeVar("Held", Array, Home)


def wkv(
    terms: Terms,
    state: Held,
    *,
    mask: Bool[Array, "b t"] | None = None,
    resets: Bool[Array, "b t"] | None = None,
    backend: Backend = "xla",
    gradient: Literal["xla", "triton"] = "xla",
) -> tuple[Float[Array, "b t h v"], Held]:
    """Run the recurrence that `Terms` defines; return each token's output and the last state.

    The state is `[b, h, v, k]`, or the `Home` of that. It passes unchanged where `mask` is false,
    and is zeroed before a step in `resets`.
    `"xla"` takes whichever of `"scan"` and `"chunked"` is faster. The rest are kernels, whose derivatives
    are those of `gradient`. `"triton"` works in tf32, needs `a` and `b`, and has no forward mode.
    """
    if not isinstance(state, Home):
        y, home = wkv(
            terms, Home(state[None], 0), mask=mask, resets=resets, backend=backend, gradient=gradient
        )
        return y, home.stack[0]
    if mask is not None:
        terms = jax.tree.map(lambda x: jnp.where(mask[..., None, None], x, 0), terms)
    plain = wkv_chunked if terms.r.shape[1] >= CHUNK else wkv_reference
    fast, derived = (
        _form(backend, plain),
        partial(_copying, plain) if gradient == "xla" else _form(gradient, plain),
    )
    stands_in = (
        gradient != "xla"
        or backend not in ("scan", "chunked", "xla")
        or (backend, plain) == ("xla", wkv_chunked)
    )
    y, stack = (standing_in(fast, derived) if stands_in else fast)(terms, state, resets)
    return y, Home(stack, state.layer)


def _form(backend: Backend, plain: Callable[..., Any]) -> Callable[..., tuple[Array, Array]]:
    """From the terms, the state's home and the resets, to the outputs and the whole stack."""
    match backend:
        case "scan":
            form: Callable[..., Any] = wkv_reference
        case "chunked":
            form = wkv_chunked
        case "xla":  # A CPU keeps the state in cache, so there chunks pay only in the gradient.
            form = on_cpu(wkv_reference, plain) if plain is wkv_chunked else plain
        case "numba":
            from pallas_kernels.recurrence.numba_cpu import wkv_numba

            form = on_cpu(wkv_numba, plain)
        case "triton":
            from pallas_kernels.recurrence.triton_gpu import wkv_triton

            form = wkv_triton
        case "tpu" | "interpret-tpu":
            from pallas_kernels.recurrence.mosaic_tpu import wkv_tpu

            form = partial(wkv_tpu, interpret=backend != "tpu")
        case _:
            from pallas_kernels.recurrence.mosaic_gpu import wkv_mosaic

            return partial(wkv_mosaic, backend=backend)
    return partial(_copying, form)


def _copying(form: Callable[..., Any], terms: Terms, home: Home, resets: Array | None) -> tuple[Array, Array]:
    y, state = form(terms, home.read(), resets)
    return y, home.written(state).stack
