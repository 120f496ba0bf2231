"""Sparse attention: a small indexer scores pools of tokens, and a query reads only the best pools.

Pools count from their segment's first token. A query also reads the pool that it leaves unfinished.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import Home
from pallas_kernels.blocks import in_blocks
from zoo.layers import ops
from zoo.layers.cache import Cache, Places
from zoo.layers.kernels import Forms
from zoo.layers.norms import LayerNorm, layer_norm
from zoo.layers.rope import Rotation
from zoo.layers.timeline import Timeline
from zoo.pytree import pytree
from zoo.weights import Dense, linear, thin_matrix, vector

_QUERIES = 32  # At a time. Each holds a score for every pool, or a copy of its selected entries.


@dataclass(frozen=True)
class IndexSizes:
    heads: int
    size: int
    tokens: int
    """The most that the selected pools hold."""
    pool: int | None
    """Without pooling, each token is a pool."""

    @property
    def span(self) -> int:
        return self.pool or 1

    @property
    def key_width(self) -> int:
        """A pooled key comes with its gate."""
        return self.size * (2 if self.pool else 1)

    def selects(self, capacity: int) -> bool:
        """Whether a cache of this size can hold a token that some query would drop."""
        return capacity >= self.tokens + self.span


@pytree
class Indexer:
    query: Dense
    head_weights: Dense
    key: Dense
    key_norm: LayerNorm
    gate: Dense | None
    gate_bias: Float[Array, "pool e"] | None

    @classmethod
    def specs(cls, sizes: IndexSizes, width: int, query_rank: int) -> Self:
        key = thin_matrix(sizes.size, width)
        return cls(
            query=thin_matrix(sizes.heads * sizes.size, query_rank),
            head_weights=thin_matrix(sizes.heads, width),
            key=key,
            key_norm=LayerNorm.specs(sizes.size),
            gate=key if sizes.pool else None,
            gate_bias=vector(sizes.pool, sizes.size) if sizes.pool else None,
        )


class IndexMemory(NamedTuple):
    pools: Cache
    """A finished pool's key lies in the entry of its last token."""
    recent: Float[Array, "stores b pool-1 key_width"]
    """The last tokens' keys and gates, of which an unfinished pool is made."""

    @classmethod
    def empty(cls, sizes: IndexSizes, stores: int, batch: int) -> Self:
        recent = jnp.zeros((stores, batch, sizes.span - 1, sizes.key_width), jnp.float32)
        return cls(Cache.empty(stores, batch, 1, sizes.size, values=False, span=sizes.span), recent)


class Selection(NamedTuple):
    pools: Int[Array, "b t n"]
    """Best first, counted within the segment. Those past the count of finished pools mean nothing."""
    span: int


def index_keys(p: Indexer, x: Float[Array, "b t d"], rotation: Rotation) -> Float[Array, "b t key_width"]:
    keys = rotation.apply(layer_norm(p.key_norm, linear(p.key, x), 1e-6)[:, :, None])[:, :, 0]
    return lax.stop_gradient(keys if p.gate is None else jnp.concatenate([keys, linear(p.gate, x)], -1))


def pooled(
    p: Indexer, keys: Array, memory: IndexMemory, store: Array, places: Places, timeline: Timeline
) -> IndexMemory:
    """The memory with the pools that these tokens finish."""
    home, span = Home(memory.recent, store), memory.pools.span
    window, recent = timeline.window(keys, home.read())
    if p.gate_bias is not None:
        members, gates = jnp.split(jnp.stack(window), 2, -1)
        keys = (members * jax.nn.softmax(gates + p.gate_bias[:, None, None], 0)).sum(0)
    slots = jnp.where(places.position % span == span - 1, places.entry // span, -1)
    return IndexMemory(memory.pools.written(store, slots, keys[:, :, None]), home.written(recent).stack)


def select(
    p: Indexer,
    x: Float[Array, "b t d"],
    low_query: Float[Array, "b t query_rank"],
    pools: Cache,
    store: Array,
    places: Places,
    rotation: Rotation,
    sizes: IndexSizes,
) -> Int[Array, "b t n"]:
    """Each query's best pools."""
    queries = rotation.apply(linear(p.query, low_query).reshape(*x.shape[:2], sizes.heads, sizes.size))
    keys, slots = Home(pools.keys, store).read()[:, 0], jnp.arange(pools.entries)

    def best(queries: Array, weights: Array, places: Places) -> Array:
        # With the keys first, a CPU does not repack them.
        columns = lax.optimization_barrier(queries.reshape(len(keys), -1, sizes.size).mT.astype(keys.dtype))
        precision = "highest" if keys.dtype == jnp.float32 else None
        matches = jnp.matmul(keys, columns, precision=precision, preferred_element_type=jnp.float32)
        matches = matches.reshape(*keys.shape[:2], *weights.shape[1:])
        scores = (jax.nn.relu(matches) * weights[:, None]).sum(3).mT
        first, count = (
            -(-places.first[..., None] // sizes.span),
            (places.position[..., None] + 1) // sizes.span,
        )
        finished = (first <= slots) & (slots < first + count)
        ranked = jnp.where(finished, scores, -jnp.inf).reshape(-1, len(slots))
        return lax.top_k(ranked, sizes.tokens // sizes.span)[1].reshape(*scores.shape[:2], -1) - first

    return in_blocks(
        best, max(1, _QUERIES // len(x)), *lax.stop_gradient((queries, linear(p.head_weights, x))), places
    )


def attend_selected(
    queries: Float[Array, "b t h k"],
    cache: Cache,
    store: Array,
    selection: Selection,
    places: Places,
    forms: Forms,
) -> Float[Array, "b t h k"]:
    """`attend`, to a copy of the entries that each query selected."""
    span = selection.span

    def some(queries: Array, pools: Array, places: Places) -> Array:
        """The latest tokens come first, so that the unfinished pool and the real pools make one run."""
        latest = places.position[..., None] + jnp.arange(2 - span, 1)
        members = (span * pools[..., None] + jnp.arange(span)).reshape(*pools.shape[:2], -1)
        index = places.first[..., None] + jnp.concatenate([latest, members], -1)
        # Without the barrier, a CPU works out an entry's index again for each of its channels.
        entries = cache.read(store, lax.optimization_barrier(index.reshape(len(index), -1)))[0]
        entries = entries.reshape(1, -1, 1, index.shape[-1], entries.shape[-1])
        finished, unfinished = jnp.divmod(places.position.reshape(-1, 1) + 1, span)
        first, last = span - 1 - unfinished, span - 2 + span * jnp.minimum(finished, pools.shape[-1])
        y = ops.attend(forms, queries.reshape(-1, 1, *queries.shape[2:]), entries, entries, 0, first, last)
        return y.reshape(queries.shape)

    return in_blocks(some, max(1, _QUERIES // len(queries)), queries, selection.pools, places)
