"""Running the chosen experts. Only those are read, each for all its tokens at once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import Home
from pallas_kernels.backends import Mosaic, is_mosaic
from pallas_kernels.rules import standing_in
from zoo.layers.kernels import Forms
from zoo.layers.swiglu import SwiGLU, gated, swiglu
from zoo.weights import Quantised, map_matrices
from zoo.weights.offloaded import is_offloaded
from zoo.weights.sharding import DATA, EXPERT, MODEL, divided, matrix_shardings, on_each_device

_TALLEST_TILE = 256


class Choices(NamedTuple):
    layer: Int[Array, ""]
    rows: Float[Array, "rows d"]
    chosen: Int[Array, "rows k"]
    """Padding chooses the count of experts."""
    weights: Float[Array, "rows k"]


def run_experts(stack: SwiGLU, choices: Choices, limit: float | None, forms: Forms) -> Float[Array, "rows d"]:
    """Each row's weighted sum of its experts' outputs. `stack` has the axes `[layers, experts, ...]`."""
    mesh = forms.mesh
    if mesh is None:
        return _weighted(stack, choices, limit, forms)
    parts, splits = mesh.shape.get(EXPERT, 1), (stack.gate.split, stack.up.split, stack.down.split)
    parts = 1 if stack.gate.shape[1] % parts else parts
    count, firsts = (
        stack.gate.shape[1] // parts,
        jnp.arange(0, stack.gate.shape[1], stack.gate.shape[1] // parts),
    )

    plain = Forms(mesh=mesh, training=forms.training)

    def own(forms: Forms, stack: SwiGLU, choices: Choices, first: Array) -> Array:
        """Each device along the mesh's axis runs its experts, and takes the other choices for padding."""
        mine = (first <= choices.chosen) & (choices.chosen < first + count)
        chosen = jnp.where(mine, choices.chosen - first, count)
        return _weighted(stack, choices._replace(chosen=chosen), limit, forms)[None]

    if is_mosaic(forms.experts) and splits in (("outputs", "outputs", "inputs"), ("whole",) * 3):
        rows, shares = divided(mesh, (len(choices.rows),), {0: DATA}), divided(mesh, (parts,), {0: EXPERT})
        summed = tuple(filter(None, (*shares.spec, MODEL if "inputs" in splits else None)))
        inputs = (
            map_matrices(lambda w: matrix_shardings(mesh, w, w.split), stack),
            Choices(divided(mesh, (), {}), rows, rows, rows),  # type: ignore[arg-type]
            shares,
        )
        outputs = jax.NamedSharding(mesh, jax.P(summed, *rows.spec))
        each = on_each_device(mesh, partial(own, replace(forms, mesh=None)), inputs, outputs)
    elif parts > 1:  # XLA divides each expert.
        specs: Any = {"in_specs": (jax.P(None, EXPERT), jax.P(), jax.P(EXPERT)), "out_specs": jax.P(EXPERT)}
        each = jax.shard_map(partial(own, plain), mesh=mesh, axis_names={EXPERT}, check_vma=False, **specs)
    else:
        each = partial(own, plain)
    return jnp.sum(each(stack, choices, firsts), 0)


def _weighted(stack: SwiGLU, choices: Choices, limit: float | None, forms: Forms) -> Array:
    (layer, rows, chosen, weights), count = choices, stack.gate.shape[1]
    everyone = jax.tree.map(lambda w: w.reshape(w.shape[0] * w.shape[1], *w.shape[2:]), stack)
    form: Callable[[_Task], Array] = partial(_one_by_one, count, limit, forms)
    if is_mosaic(forms.experts) and _kernel_serves(everyone, len(rows)):
        form = standing_in(partial(_all_at_once, count, limit, forms.experts), form)
    elif forms.training and not isinstance(stack.gate, Quantised):
        form = partial(_tiled, count, _TALLEST_TILE, partial(_gathered, limit))
    outputs = form(_Task(everyone, layer * count, rows, chosen))
    return (outputs * jnp.where(chosen < count, weights, 0)[..., None]).sum(1)


class _Task(NamedTuple):
    everyone: SwiGLU
    """The experts of all layers, in one stack."""
    first: Int[Array, ""]
    """Where this layer's begin."""
    rows: Float[Array, "rows d"]
    chosen: Int[Array, "rows k"]


class _Tiles(NamedTuple):
    """The choices in the order of their experts, cut into tiles that each have one expert."""

    height: int
    order: Int[Array, " choices"]
    owners: Int[Array, " tiles"]
    starts: Int[Array, " tiles"]
    ends: Int[Array, " tiles"]
    """Of the owner's choices. There are tiles for any choice, and the spare ones start at their end."""

    @classmethod
    def of(cls, chosen: Int[Array, "rows k"], count: int, tallest: int) -> Self:
        total = chosen.size
        height = min(tallest, len(chosen), 1 << (2 * total // count).bit_length())
        loads = jnp.bincount(chosen.ravel(), length=count + 1)[:count]
        tiles, tile = -(-loads // height), jnp.arange(min(total, count + total // height))
        owners = jnp.minimum((tiles.cumsum() <= tile[:, None]).sum(1), count - 1)
        ends = loads.cumsum()[owners]
        starts = jnp.minimum(ends - loads[owners] + height * (tile - (tiles.cumsum() - tiles)[owners]), ends)
        return cls(height, jnp.argsort(chosen.ravel()), owners, starts, ends)


def _one_by_one(count: int, limit: float | None, forms: Forms, task: _Task) -> Float[Array, "rows k d"]:
    everyone, first, rows, chosen = task

    def expert(number: Array, rows: Array, is_wanted: Array) -> Array:
        def apply(rows: Array) -> Array:
            return swiglu(forms.layer(everyone, first + number), rows, limit)

        # A branch costs more than it saves, unless it saves a transfer, or many choices are another device's.
        skips = is_offloaded(everyone.gate) or (forms.mesh and EXPERT in forms.mesh.shape)
        y: Array = lax.cond(is_wanted, apply, jnp.zeros_like, rows) if skips else apply(rows)
        return y

    if len(rows) == 1:
        alone: Array = lax.map(lambda number: expert(number % count, rows, number < count), chosen[0])
        return alone.swapaxes(0, 1)
    height, order, *tiles = _Tiles.of(chosen, count, _TALLEST_TILE)
    ordered = jnp.pad(rows[order // chosen.shape[1]], ((0, height), (0, 0)))

    def run(outputs: Array, tile: Sequence[Array]) -> tuple[Array, None]:
        """A tile's spare rows are zeros, which the CPU kernel skips, and later tiles write over."""
        owner, start, end = tile
        own = start + jnp.arange(height)[:, None] < end
        y = expert(owner, jnp.where(own, lax.dynamic_slice_in_dim(ordered, start, height), 0), start < end)
        return lax.dynamic_update_slice_in_dim(outputs, y, start, 0), None

    outputs, _ = lax.scan(run, jnp.zeros_like(ordered), tiles)
    places = (
        jnp.zeros_like(order).at[order].set(jnp.arange(chosen.size, dtype=order.dtype), unique_indices=True)
    )
    return outputs[places.reshape(chosen.shape)]


def _kernel_serves(everyone: SwiGLU, rows: int) -> bool:
    from pallas_kernels.product.mosaic import suits

    return all(
        not is_offloaded(weight) and suits(min(rows, 2), weight) for weight in (everyone.gate, everyone.down)
    )


def _all_at_once(count: int, limit: float | None, backend: Mosaic, task: _Task) -> Float[Array, "rows k d"]:
    """On a GPU, one launch takes a matrix of every tile's expert."""
    from pallas_kernels.product.mosaic import products
    from pallas_kernels.product.mosaic_tiles import most_rows

    def experts(everyone: SwiGLU, numbers: Array, x: Float[Array, "tiles height d"]) -> Array:
        gate, up, down = (Home(w, numbers) for w in (everyone.gate, everyone.up, everyone.down))
        gates, ups = products([x, x], [gate, up], backend)
        return products([gated(gates, ups, limit)], [down], backend)[0]

    if len(task.rows) == 1:
        return experts(task.everyone, task.first + task.chosen[0] % count, task.rows[None]).swapaxes(0, 1)
    return _tiled(count, min(map(most_rows, (task.everyone.gate, task.everyone.down))), experts, task)


def _gathered(limit: float | None, everyone: SwiGLU, numbers: Array, x: Array) -> Array:
    """For training. The gradient of a loop over tiles would add up a whole stack at each."""
    return jax.vmap(partial(swiglu, limit=limit))(jax.tree.map(lambda w: w[numbers], everyone), x)


def _tiled(
    count: int, tallest: int, experts: Callable[[SwiGLU, Array, Array], Array], task: _Task
) -> Float[Array, "rows k d"]:
    """`experts(everyone, numbers, x)` runs all the tiles. A spare one has a negative number."""
    everyone, first, rows, chosen = task
    height, order, owners, starts, ends = _Tiles.of(chosen, count, tallest)
    places = starts[:, None] + jnp.arange(max(height, 2))
    choices = jnp.where(places < jnp.minimum(ends, starts + height)[:, None], order[places], chosen.size)
    y = experts(everyone, jnp.where(starts < ends, first + owners, -1), rows[choices // chosen.shape[1]])
    slots = jnp.full(chosen.size, choices.size).at[choices.ravel()].set(jnp.arange(choices.size), mode="drop")
    return y.reshape(choices.size, -1).at[slots.reshape(chosen.shape)].get(mode="fill", fill_value=0)
