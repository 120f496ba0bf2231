"""A matrix with a low-rank adapter (LoRA) beside it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.matrices import Dense
from zoo.pytree import dotted, pytree, static

Tree = TypeVar("Tree")


@pytree
class Adapted:
    """`base + scale * up @ down`. The pair is in float32."""

    base: Any
    """A matrix of any kind."""
    down: Float[Array, "*stack rank in"]
    up: Float[Array, "*stack out rank"]
    scale: float = static()

    def change(self) -> Float[Array, "*stack out in"]:
        return self.scale * jnp.matmul(self.up, self.down, precision="highest")


def map_adaptable(function: Callable[[str, Dense | Adapted], Any], params: Tree) -> Tree:
    """Over each matrix, adapted or not, with its path."""
    mapped: Tree = jax.tree.map_with_path(
        lambda keys, x: function(dotted(keys), x) if _is_matrix(x) else x, params, is_leaf=_is_matrix
    )
    return mapped


def adapted_in(params: Any) -> dict[str, Adapted]:
    return {
        dotted(keys): x for keys, x in jax.tree.leaves_with_path(params, _is_matrix) if isinstance(x, Adapted)
    }


def _is_matrix(x: Any) -> bool:
    return isinstance(x, Dense | Adapted)
