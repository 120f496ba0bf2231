"""A mesh's axes, and dividing arrays, matrices and kernels over them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax

from pallas_kernels.matrices import BlockScaled, Packed, Split

Out = TypeVar("Out")

DATA, EXPERT, MODEL = AXES = "data", "expert", "model"


def divided(mesh: jax.sharding.Mesh, shape: tuple[int, ...], axes: dict[int, str]) -> jax.NamedSharding:
    """Each of `axes` over the mesh's axis of that name. One that it does not divide stays whole."""
    names: list[str | None] = [None] * len(shape)
    for axis, name in axes.items():
        if mesh.shape.get(name, 1) > 1 and shape[axis] % mesh.shape[name] == 0:
            names[axis] = name
    return jax.NamedSharding(mesh, jax.P(*names))


def split_of(mesh: jax.sharding.Mesh, matrix: Any, wanted: Split | None) -> Split:
    """The axis of a matrix that the mesh divides: the one wanted, or else the other."""
    outputs, inputs, parts = matrix.shape[-2], matrix.values.shape[-1], mesh.shape.get(MODEL, 1)
    if wanted is None or parts == 1 or (outputs % parts and inputs % parts):
        return "whole"
    return "inputs" if inputs % parts == 0 and (wanted == "inputs" or outputs % parts > 0) else "outputs"


def matrix_shardings(mesh: jax.sharding.Mesh, matrix: Any, split: Split) -> Any:
    """For each leaf of a matrix or a stack. A stack's second axis runs over experts."""
    depth = len(matrix.shape) - 2
    experts, own = (
        {1: EXPERT} if depth > 1 else {},
        {"outputs": {depth: MODEL}, "inputs": {-1: MODEL}, "whole": {}},
    )
    found = jax.tree.map(lambda x: divided(mesh, x.shape, experts | own[split]), matrix)
    if isinstance(matrix, Packed) and split == "outputs":
        return replace(found, columns=divided(mesh, matrix.columns.shape, experts))
    return found


def parts_stand_alone(mesh: jax.sharding.Mesh, matrix: Any, split: Split) -> bool:
    """Whether each device's part is a matrix too, which it is not if the mesh cuts some of many blocks."""
    if not isinstance(matrix, BlockScaled) or split == "whole":
        return True
    axis = -1 if split == "inputs" else -2
    return (
        matrix.scales.shape[axis] == 1 or matrix.shape[axis] % (matrix.block[axis] * mesh.shape[MODEL]) == 0
    )


def on_each_device(
    mesh: jax.sharding.Mesh, function: Callable[..., Out], inputs: Any, outputs: Any
) -> Callable[..., Out]:
    """`function` of each device's parts, given their shardings. XLA cannot divide a kernel."""
    specs = jax.tree.map(lambda sharding: sharding.spec, (inputs, outputs))
    return jax.shard_map(function, mesh=mesh, in_specs=specs[0], out_specs=specs[1], check_vma=False)
