"""A stack of matrices whose later layers stay in the host's memory."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import Home
from pallas_kernels.matrices import Dense
from zoo.errors import ZooError
from zoo.pytree import pytree

Tree = TypeVar("Tree")


@pytree
class Offloaded(Dense):
    values: Any
    """The first layers, which are on the device: a matrix of the same kind as `hosted`."""
    hosted: Dense

    @property
    def dtype(self) -> np.dtype:
        return self.hosted.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kept + self.hosted.shape[0], *self.hosted.shape[1:]

    @property
    def kept(self) -> int:
        return int(self.values.shape[0])

    def fetch(self, layer: Any) -> Dense:
        """Bring one of the hosted layers to the device."""
        fetched: Dense = _fetched(self.hosted, layer - self.kept)
        return fetched

    def layer(self, layer: Any) -> Dense:
        """Any layer, on the device. A branch hides its transfer from XLA, which cannot then overlap it."""
        if not self.kept:
            return self.fetch(layer)
        found: Dense = lax.cond(layer < self.kept, lambda i: Home(self.values, i).read(), self.fetch, layer)
        return found


@jax.custom_jvp
@jax.custom_batching.custom_vmap  # Under `vmap`, even a slice that is not mapped would become a gather.
def _fetched(hosted: Dense, layer: Any) -> Any:
    return jax.device_put(Home(hosted, layer).read(), jax.memory.Space.Device)


@_fetched.fun.def_vmap  # type: ignore[attr-defined, untyped-decorator]
def _(size: int, batched: Any, hosted: Dense, layers: Any) -> Any:
    if any(jax.tree.leaves(batched[0])):
        raise ZooError("vmap cannot run over offloaded matrices. Load without offloading.")
    found = lax.map(lambda layer: _fetched(hosted, layer), layers)
    return found, jax.tree.map(lambda _: True, found)


@_fetched.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise ZooError("Offloaded matrices have no gradient. Leave them out of it, or load without offloading.")


def is_offloaded(node: Any) -> bool:
    return isinstance(node, Offloaded)


def offloaded_in(tree: Any) -> list[Offloaded]:
    return list(filter(is_offloaded, jax.tree.leaves(tree, is_offloaded)))


def layer_of(stack: Tree, layer: ArrayLike, fetched: list[Dense] | None = None) -> Tree:
    """One layer of every parameter. `fetched` may hold those of its offloaded matrices already."""
    ready = iter(fetched or (weight.layer(layer) for weight in offloaded_in(stack)))
    found: Tree = jax.tree.map(
        lambda x: next(ready) if is_offloaded(x) else Home(x, layer).read(), stack, is_leaf=is_offloaded
    )
    return found
