"""What a GLM remembers, and taking back tokens that it has read."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels import Home
from zoo.layers.cache import Cache
from zoo.layers.delta import DeltaInputs, DeltaMemory, remember
from zoo.layers.indexer import IndexMemory
from zoo.layers.kernels import Kernels
from zoo.layers.timeline import Timeline
from zoo.models.glm.config import GLMConfig
from zoo.models.glm.params import layers_with


class Memory(NamedTuple):
    """The draft block has the last store of `cache` and of `indexer`."""

    cache: Cache
    indexer: IndexMemory | None
    delta: DeltaMemory | None
    last: Float[Array, "1 b d"] | None
    """The last token's final hidden vector, which the draft block pairs with the next token."""


class Journal(NamedTuple):
    """What a pass did to the memory that its length cannot undo."""

    delta: DeltaInputs | None
    index_keys: Float[Array, "stores b t key_width"] | None
    hidden: Float[Array, "b t d"] | None = None

    @classmethod
    def blank(cls, c: GLMConfig, batch: int, length: int) -> Self:
        rows = _stores(c, "indexer"), batch, length
        return cls(
            DeltaInputs.blank(c.delta, _stores(c, "delta"), batch, length) if c.delta else None,
            jnp.zeros((*rows, c.index.key_width), jnp.float32) if c.index else None,
        )


def empty(c: GLMConfig, params: Any, batch: int) -> Memory:
    if c.latent:
        cache = Cache.empty(_stores(c, "latent"), batch, 1, c.latent.rank + c.rope_size, values=False)
    else:
        cache = Cache.empty(_stores(c, "attention"), batch, c.kv_heads, c.head_size)
    return Memory(
        cache,
        IndexMemory.empty(c.index, _stores(c, "indexer"), batch) if c.index else None,
        DeltaMemory.empty(c.delta, _stores(c, "delta"), batch) if c.delta else None,
        jnp.zeros((1, batch, c.width), jnp.float32) if c.drafts else None,
    )


def keep(c: GLMConfig, memory: Memory, journal: Journal, timeline: Timeline, kernels: Kernels) -> Memory:
    """Replay the journal for the tokens that `timeline` keeps. The caches hold them already."""
    index, delta = memory.indexer, memory.delta
    if index and journal.index_keys is not None:
        index = index._replace(recent=jax.vmap(timeline.window)(journal.index_keys, index.recent)[1])

    def replay(layer: Array, delta: DeltaMemory) -> DeltaMemory:
        return remember(Home(journal.delta, layer).read(), delta, layer, timeline, kernels.prefill)

    if delta:
        delta = lax.fori_loop(0, len(delta.recent), replay, delta)
    assert journal.hidden is not None and memory.last is not None
    return Memory(memory.cache, index, delta, timeline.shift(journal.hidden, memory.last[0])[1][None])


def _stores(c: GLMConfig, part: str) -> int:
    return len(layers_with(part, c.kinds + c.draft_kinds))
