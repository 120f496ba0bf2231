"""The hot ops, in a model's forms. On a mesh, each device runs a kernel on its own rows and heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

import pallas_kernels
from pallas_kernels import Home, Terms
from zoo.layers.kernels import Forms
from zoo.layers.timeline import Timeline
from zoo.weights.sharding import DATA, MODEL, divided, on_each_device


def wkv(forms: Forms, terms: Terms, state: Home, timeline: Timeline) -> tuple[Float[Array, "b t h v"], Home]:
    def run(terms: Terms, state: Home, mask: Array | None, resets: Array | None) -> Any:
        return pallas_kernels.wkv(
            terms, state, mask=mask, resets=resets, backend=forms.wkv, gradient=forms.gradient
        )

    op: Callable[..., tuple[Array, Home]] = run
    if forms.mesh and not forms.wkv == forms.gradient == "xla":
        rows, heads, stack, whole = _shardings(forms.mesh, len(terms.r), terms.r.shape[2])
        op = on_each_device(
            forms.mesh, run, (heads, Home(stack, whole), rows, rows), (heads, Home(stack, whole))
        )
    return op(terms, state, timeline.mask, timeline.resets)


def attend(
    forms: Forms, queries: Array, keys: Array, values: Array, store: ArrayLike, first: Array, last: Array
) -> Float[Array, "b t heads k"]:
    op: Callable[..., Array] = partial(pallas_kernels.attend, backend=forms.attention)
    if forms.mesh and forms.attention != "xla":
        rows, heads, stack, whole = _shardings(forms.mesh, len(queries), keys.shape[2])
        op = on_each_device(forms.mesh, op, (heads, stack, stack, whole, rows, rows), heads)
    return op(queries, keys, values, jnp.asarray(store), first, last)


def remix(forms: Forms, x: Array, scores: Array, writes: Array, y: Array, rounds: int, eps: float) -> Array:
    op: Callable[..., Array] = partial(pallas_kernels.remix, rounds=rounds, eps=eps, backend=forms.streams)
    if forms.mesh and forms.streams != "xla":
        rows = _shardings(forms.mesh, len(x), 1)[0]
        op = on_each_device(forms.mesh, op, rows, rows)
    return op(x, scores, writes, y)


def _shardings(mesh: Any, batch: int, heads: int) -> tuple[Any, Any, Any, Any]:
    """Of arrays `[b, ...]`, `[b, t, h, ...]` and `[layers, b, h, ...]`, and of one that is not divided."""
    return (
        divided(mesh, (batch,), {0: DATA}),
        divided(mesh, (batch, 1, heads), {0: DATA, 2: MODEL}),
        divided(mesh, (1, batch, heads), {1: DATA, 2: MODEL}),
        divided(mesh, (), {}),
    )
