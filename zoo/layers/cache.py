"""The keys and values that attention has seen, written in place."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from zoo.layers.timeline import Timeline
from zoo.pytree import pytree, static

Tree = TypeVar("Tree")


@pytree
class Cache:
    """A store for each attention call of a pass. What lies beyond a row's length means nothing."""

    keys: Float[Array, "stores b h entries k"]
    values: Float[Array, "stores b h entries k"] | None
    """Latent attention has none: its keys serve as both."""
    first: Int[Array, "1 b"]
    """Where each row's current segment begins."""
    span: int = static(default=1)
    """The tokens that share an entry."""

    @classmethod
    def empty(
        cls, stores: int, batch: int, heads: int, size: int, *, values: bool = True, span: int = 1
    ) -> Self:
        """It has no room until it is resized."""
        nothing = jnp.zeros((stores, batch, heads, 0, size), jnp.float32)
        return cls(nothing, nothing if values else None, jnp.zeros((1, batch), jnp.int32), span)

    @property
    def entries(self) -> int:
        return self.keys.shape[3]

    def resized(self, capacity: int, dtype: DTypeLike | None = None) -> Self:
        entries = -(-capacity // self.span)
        padding = [(0, 0)] * 3 + [(0, max(entries - self.entries, 0)), (0, 0)]
        return self._mapped(lambda x: jnp.pad(x[:, :, :, :entries].astype(dtype or x.dtype), padding))

    def read(self, store: ArrayLike, index: Int[Array, "b t"]) -> tuple[Array, Any]:
        """Keys and values, `[..., b, t, h, k]`. `store` broadcasts against `index`."""
        found = self._mapped(lambda x: x.at[self._at(store, index)].get(mode="clip"))
        return found.keys, found.values

    def written(self, store: ArrayLike, index: Int[Array, "b t"], keys: Array, values: Any = None) -> Self:
        """With entries as `read` gives them. An index outside the cache, such as -1, writes nothing."""
        at = self._at(store, index)
        return self._mapped(
            lambda old, new: old.at[at].set(new.astype(old.dtype), mode="drop", wrap_negative_indices=False),
            (keys, values),
        )

    def _mapped(self, function: Callable[..., Array], *others: Any) -> Self:
        keys, values = jax.tree.map(function, (self.keys, self.values), *others)
        return dataclasses.replace(self, keys=keys, values=values)

    def _at(self, store: ArrayLike, index: Array) -> Any:
        return jnp.asarray(store, jnp.int32), jnp.arange(self.keys.shape[1])[:, None], slice(None), index


class Places(NamedTuple):
    """Where a call's tokens go in the cache. Each sees the entries from `first` to its own."""

    entry: Int[Array, "b t"]
    """-1 for padding."""
    first: Int[Array, "b t"]
    position: Int[Array, "b t"]
    """In the text, for RoPE."""
    also: tuple[Int[Array, "b t"], Int[Array, "b t"]] | None = None
    """In training, the first and the last of some more entries that it sees."""

    @property
    def spans(self) -> list[tuple[Array, Array]]:
        return [(self.first, self.entry), *filter(None, [self.also])]


def place(cache: Cache, timeline: Timeline, length: int) -> tuple[Places, Cache]:
    """Places for `length` tokens in order, and the cache with its last segment noted."""
    real = jnp.ones((len(timeline.start), length), bool) if timeline.mask is None else timeline.mask
    index = timeline.start[:, None] + real.cumsum(1, dtype=jnp.int32) - 1
    first = jnp.broadcast_to(cache.first.T, index.shape)
    if timeline.resets is not None:
        first = jax.lax.cummax(jnp.where(timeline.resets, index, first), axis=1)
    noted = dataclasses.replace(cache, first=first[None, :, -1])
    return Places(jnp.where(real, index, -1), first, index - first), noted


def map_caches(function: Callable[..., Any], tree: Tree, *others: Any) -> Tree:
    """`jax.tree.map` over the caches in `tree`, leaving the rest as it is."""
    mapped: Tree = jax.tree.map(
        lambda x, *rest: function(x, *rest) if isinstance(x, Cache) else x, tree, *others, is_leaf=_is_cache
    )
    return mapped


def with_caches(tree: Tree, source: Tree) -> Tree:
    """`tree` with the caches of `source`. Its own may be `None`."""
    joined: Tree = jax.tree.map(lambda x, own: x if _is_cache(x) else own, source, tree, is_leaf=_is_cache)
    return joined


def capacity_of(tree: Any) -> int | None:
    """The tokens that the caches in `tree` can hold, if it has any."""
    caches = filter(_is_cache, jax.tree.leaves(tree, is_leaf=_is_cache))
    return min((cache.entries * cache.span for cache in caches), default=None)


def _is_cache(node: Any) -> bool:
    return isinstance(node, Cache)
