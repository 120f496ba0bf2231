"""Multi-head latent attention. Only the latent is cached, and no key or value is ever expanded."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import attend_whole, matmul_by_head
from zoo.layers import ops
from zoo.layers.cache import Cache, Places
from zoo.layers.indexer import Selection, attend_selected
from zoo.layers.kernels import Forms
from zoo.layers.norms import RMSNorm, rms_norm
from zoo.layers.rope import Rotation
from zoo.pytree import pytree
from zoo.weights import Dense, linear, matrix, thin_matrix


@dataclass(frozen=True)
class LatentSizes:
    query_rank: int
    rank: int
    key_size: int
    """Without the rotated channels, which all heads share."""
    value_size: int
    eps: float


@pytree
class Latent:
    query_down: Dense
    query_norm: RMSNorm
    query_up: Dense
    down: Dense
    """Gives the latent, and then the rotated channels."""
    norm: RMSNorm
    up: Dense
    """For each head, the map to its keys and then the map to its values."""
    output: Dense

    @classmethod
    def specs(cls, sizes: LatentSizes, width: int, heads: int, rotated: int) -> Self:
        return cls(
            query_down=matrix(sizes.query_rank, width),
            query_norm=RMSNorm.specs(sizes.query_rank),
            query_up=matrix(heads * (sizes.key_size + rotated), sizes.query_rank),
            down=thin_matrix(sizes.rank + rotated, width),
            norm=RMSNorm.specs(sizes.rank),
            up=matrix(heads * (sizes.key_size + sizes.value_size), sizes.rank, sensitive=True),
            output=matrix(width, heads * sizes.value_size, gain=0.5, split="inputs", writes=True),
        )


def query_latent(p: Latent, x: Float[Array, "b t d"], sizes: LatentSizes) -> Float[Array, "b t query_rank"]:
    """An indexer reads it too."""
    return rms_norm(p.query_norm, linear(p.query_down, x), sizes.eps)


def latent_attention(
    p: Latent,
    x: Float[Array, "b t d"],
    low_query: Float[Array, "b t query_rank"],
    selection: Selection | None,
    cache: Cache,
    store: Array,
    places: Places,
    rotation: Rotation,
    forms: Forms,
    sizes: LatentSizes,
) -> tuple[Float[Array, "b t d"], Cache]:
    """Write these tokens' latents to one store of the cache, and attend to it, or to a `selection` of it."""
    latent, turned = jnp.split(linear(p.down, x)[:, :, None], [sizes.rank], -1)
    entries = jnp.concatenate([rms_norm(p.norm, latent, sizes.eps), rotation.apply(turned)], -1)
    cache = cache.written(store, places.entry, entries)

    maps = p.up.array().reshape(-1, sizes.key_size + sizes.value_size, sizes.rank)
    to_keys, to_values = jnp.split(maps, [sizes.key_size], 1)
    q = linear(p.query_up, low_query).reshape(*x.shape[:2], len(maps), -1)
    scale = (entries.shape[-1] / q.shape[-1]) ** 0.5  # `attend` scales by the latent's size.
    q, turned = jnp.split(q * scale, [sizes.key_size], -1)
    q = jnp.concatenate([matmul_by_head(q, to_keys.mT), rotation.apply(turned)], -1)
    if selection is None and forms.training:
        y = attend_whole(q, keys := entries.astype(cache.keys.dtype), keys, places.spans)
    elif selection is None:
        y = ops.attend(forms, q, cache.keys, cache.keys, store, places.first, places.entry)
    else:
        y = attend_selected(q, cache, store, selection, places, forms)
    y = matmul_by_head(y[..., : sizes.rank], to_values)
    return linear(p.output, y.reshape(*x.shape[:2], -1)), cache
