"""The hot ops, in a model's forms. On a mesh, each device runs a kernel on its own rows and heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Float

import pallas_kernels
from pallas_kernels import Home, Terms
from pallas_kernels.backends import is_mosaic
from pallas_kernels.rules import standing_in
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


def around_wkv(
    forms: Forms, per_head: Callable[..., Array], constants: Any, rows: Any, state: Home, timeline: Timeline
) -> tuple[Float[Array, "b t d"], Home]:
    """`per_head(constants, rows, wkv)`, which works along the last axis and calls `wkv(terms)` once.

    The leaves of `constants` are `[h, n]` and those of `rows` are `[b, t, h, n]`, where n may be 1. For one
    token, a GPU does it all in the recurrence's launch.
    """

    def plain(constants: Any, rows: Any, state: Home, timeline: Timeline) -> tuple[Array, Array]:
        def recur(terms: Terms) -> Array:
            nonlocal state
            y, state = wkv(forms, terms._replace(g=jnp.broadcast_to(terms.g, terms.k.shape)), state, timeline)
            return y

        y = per_head(constants, rows, recur)
        return y.reshape(*y.shape[:2], -1), state.stack

    def fused(constants: Any, rows: Any, state: Home, timeline: Timeline) -> tuple[Array, Array]:
        from pallas_kernels.recurrence.mosaic_head import head_step

        def joined(tree: Any, count: int) -> Home:
            """In one array, which XLA fills in one launch."""
            leaves = [
                jnp.broadcast_to(x.reshape(count, heads, -1), (count, heads, size))
                for x in jax.tree.leaves(tree)
            ]
            return Home(jnp.stack(leaves, 1).reshape(count, len(leaves), -1), jnp.arange(count))

        def work(shared: list[Array], own: list[Array], _: Any, recur: Any) -> Array:
            trees = (
                jax.tree.unflatten(jax.tree.structure(x), y) for x, y in ((constants, shared), (rows, own))
            )
            return per_head(*trees, recur)

        assert is_mosaic(forms.step)
        real = jnp.ones(batch, bool) if timeline.mask is None else timeline.mask[:, 0]
        y, stack = head_step(
            Partial(work, joined(constants, 1), joined(rows, batch)), [], state, real, forms.step
        )
        return y[:, None], stack

    (_, batch, heads, size, _), length = state.stack.shape, jax.tree.leaves(rows)[0].shape[1]
    is_fused = (
        is_mosaic(forms.step)
        and length == 1
        and size in (64, 128)
        and timeline.resets is None
        and not forms.mesh
    )
    y, stack = (standing_in(fused, plain) if is_fused else plain)(constants, rows, state, timeline)
    return y, Home(stack, state.layer)


def attend(
    forms: Forms, queries: Array, keys: Array, values: Array, store: ArrayLike, first: Array, last: Array
) -> Float[Array, "b t heads k"]:
    op: Callable[..., Array] = partial(pallas_kernels.attend, backend=forms.attention)
    if forms.mesh and forms.attention != "xla":
        rows, heads, stack, whole = _shardings(forms.mesh, len(queries), keys.shape[2])
        op = on_each_device(forms.mesh, op, (heads, stack, stack, whole, rows, rows), heads)
    return op(queries, keys, values, jnp.asarray(store), first, last)


def remix(
    forms: Forms, arrays: tuple[Array, ...], removed: tuple[Any, Any], rounds: int, eps: float
) -> Array:
    op: Callable[..., Array] = partial(pallas_kernels.remix, rounds=rounds, eps=eps, backend=forms.streams)
    if forms.mesh and forms.streams != "xla":
        rows, *_, whole = _shardings(forms.mesh, len(arrays[0]), 1)
        op = on_each_device(forms.mesh, op, (*[rows] * len(arrays), whole, whole), rows)
    return op(*arrays, *removed)


def _shardings(mesh: Any, batch: int, heads: int) -> tuple[Any, Any, Any, Any]:
    """Of arrays `[b, ...]`, `[b, t, h, ...]` and `[layers, b, h, ...]`, and of one that is not divided."""
    return (
        divided(mesh, (batch,), {0: DATA}),
        divided(mesh, (batch, 1, heads), {0: DATA, 2: MODEL}),
        divided(mesh, (1, batch, heads), {1: DATA, 2: MODEL}),
        divided(mesh, (), {}),
    )
