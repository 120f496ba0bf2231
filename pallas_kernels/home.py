"""One layer of a stack, left where it lies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.typing import ArrayLike


class Home(NamedTuple):
    """XLA would copy a layer out of its stack before every kernel, and back after. Kernels take this."""

    stack: Any
    """An array with the layers along its first axis, or a tree of them."""
    layer: ArrayLike

    def read(self) -> Any:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, self.layer, keepdims=False), self.stack)

    def written(self, value: Any) -> "Home":
        stack = jax.tree.map(
            lambda x, y: lax.dynamic_update_index_in_dim(x, y, self.layer, 0), self.stack, value
        )
        return Home(stack, self.layer)


def map_homes(function: Callable[[Home], Any], tree: Any) -> Any:
    """`jax.tree.map` over the homes in `tree`, leaving the rest as it is."""
    return jax.tree.map(
        lambda x: function(x) if isinstance(x, Home) else x, tree, is_leaf=lambda x: isinstance(x, Home)
    )
