"""The two things that models do with a matrix, and finding the matrices in a tree."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import Home, matmul, matmuls
from pallas_kernels.backends import Backend, is_mosaic
from pallas_kernels.matrices import Dense, Split
from zoo.pytree import dotted, pytree, static
from zoo.weights.adapted import Adapted
from zoo.weights.sharding import DATA, MODEL, divided, matrix_shardings, on_each_device

Tree = TypeVar("Tree")


@pytree
class InPlace:
    """A matrix that a kernel reads where it lies. It exists only inside a traced call."""

    weight: Dense
    home: Home
    backend: Backend = static()
    mesh: jax.sharding.Mesh | None = static()

    def array(self) -> Array:
        return self.weight.array()

    def part(self, i: int) -> Dense:
        return self.weight.part(i)


def linear(weight: Dense | InPlace | Adapted, x: Float[Array, "*rows in"]) -> Float[Array, "*rows out"]:
    """Apply `weight` to each row of `x`; the result is float32."""
    if isinstance(weight, Adapted):
        thin: Array = matmul(weight.scale * matmul(x, weight.down), weight.up)
        return linear(weight.base, x) + thin
    if isinstance(weight, InPlace) and weight.mesh:
        return _divided(weight.mesh, [weight], [x])[0]
    y: Array = (
        matmul(x, weight.weight, weight.home, backend=weight.backend)
        if isinstance(weight, InPlace)
        else matmul(x, weight)
    )
    return y


def linears(*pairs: tuple[Dense | InPlace, Array]) -> list[Array]:
    """`linear` for each weight and its input. They have the same rows, so a GPU needs only one launch."""
    placed = [w for w, _ in pairs if isinstance(w, InPlace) and is_mosaic(w.backend)]
    if len(placed) < len(pairs):
        return [linear(*pair) for pair in pairs]
    if placed[0].mesh:
        return _divided(placed[0].mesh, placed, [x for _, x in pairs])
    ys: list[Array] = matmuls(
        [x for _, x in pairs],
        [w.weight for w in placed],
        [w.home for w in placed],
        backend=placed[0].backend,
    )
    return ys


def _divided(mesh: jax.sharding.Mesh, weights: list[InPlace], xs: list[Array]) -> list[Array]:
    """Each device multiplies by its own part of each matrix."""

    def own(weights: list[InPlace], xs: list[Array]) -> list[Array]:
        ys = linears(*((replace(w, mesh=None), x) for w, x in zip(weights, xs, strict=True)))
        return [
            lax.psum(y, MODEL) if w.weight.split == "inputs" else y for w, y in zip(weights, ys, strict=True)
        ]

    def parts(w: Any) -> Any:
        matrix, stack = (matrix_shardings(mesh, x, w.weight.split) for x in (w.weight, w.home.stack))
        return replace(w, weight=matrix, home=Home(stack, divided(mesh, (), {})))  # type: ignore[arg-type]

    def rows(side: Split, w: InPlace, x: Array) -> jax.NamedSharding:
        axes = ({0: DATA} if x.ndim > 1 else {}) | ({-1: MODEL} if w.weight.split == side else {})
        return divided(mesh, (*x.shape[:-1], mesh.size), axes)

    inputs, outputs = (list(map(partial(rows, side), weights, xs)) for side in ("inputs", "outputs"))
    return on_each_device(mesh, own, (list(map(parts, weights)), inputs), outputs)(weights, xs)


def embed(table: Dense, ids: Int[Array, "*rows"]) -> Float[Array, "*rows d"]:
    """Look up rows. An id out of range gives NaN, since a traced one cannot raise."""
    rows = table.values.at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    return rows.astype(jnp.float32)


def map_matrices(function: Callable[..., Any], params: Tree, *others: Tree) -> Tree:
    """`jax.tree.map` over the matrices of `params`, leaving the rest as it is."""
    mapped: Tree = jax.tree.map(
        lambda x, *rest: function(x, *rest) if isinstance(x, Dense) else x,
        params,
        *others,
        is_leaf=lambda x: isinstance(x, Dense),
    )
    return mapped


def map_named_matrices(function: Callable[[str, Dense], Any], params: Tree) -> Tree:
    """`map_matrices`, with each one's path."""
    mapped: Tree = jax.tree.map_with_path(
        lambda keys, x: function(dotted(keys), x) if isinstance(x, Dense) else x,
        params,
        is_leaf=lambda x: isinstance(x, Dense),
    )
    return mapped
