"""Putting values where a model can use them, and keeping the processes of a mesh in step."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from zoo.models import State
from zoo.placement.devices import device_of
from zoo.weights.sharding import divided

Tree = TypeVar("Tree")


def shardings_on(mesh: jax.sharding.Mesh, tree: Any) -> Any:
    """States are divided. Every device has all of anything else, so that any host can read it."""
    return jax.tree.map(
        lambda x: x.shardings(mesh) if isinstance(x, State) else divided(mesh, x.shape, {}),
        tree,
        is_leaf=lambda x: isinstance(x, State),
    )


def beside(model: Any, tree: Tree) -> Tree:
    """`tree`, on the devices of a model or a network."""
    if (mesh := model.kernels.mesh) is None:
        moved: Tree = jax.device_put(tree, device_of(model))
        return moved

    def spread(x: Any, sharding: jax.NamedSharding) -> Any:
        if isinstance(x, jax.Array) and x.sharding.device_set == sharding.device_set:
            return jax.device_put(x, sharding)
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    everywhere: Tree = jax.tree.map(spread, tree, shardings_on(mesh, tree))
    return everywhere


def first_process(mesh: jax.sharding.Mesh | None, tree: Tree) -> Tree:
    """The first process's `tree`. It is for what depends on a clock or on chance."""
    if mesh is None or not mesh.is_multi_process:
        return tree
    first: Tree = jax.tree.map(
        lambda x, y: np.asarray(y, x.dtype), tree, multihost_utils.broadcast_one_to_all(tree)
    )
    return first
