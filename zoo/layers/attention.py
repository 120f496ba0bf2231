"""Grouped-query attention with RoPE."""

from typing import Self

from jax.typing import ArrayLike
from jaxtyping import Array, Float

from pallas_kernels import attend_whole
from zoo.layers import ops
from zoo.layers.cache import Cache, Places
from zoo.layers.kernels import Forms
from zoo.layers.norms import RMSNorm, rms_norm
from zoo.layers.rope import Rotation
from zoo.pytree import pytree
from zoo.weights import Dense, linear, linears, matrix, vector


@pytree
class Attention:
    query: Dense
    key: Dense
    value: Dense
    output: Dense
    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    query_bias: Float[Array, " h*k"] | None
    key_bias: Float[Array, " h*k"] | None
    value_bias: Float[Array, " h*k"] | None

    @classmethod
    def specs(
        cls, width: int, heads: int, kv_heads: int, size: int, *, head_norm: bool, bias: bool = False
    ) -> Self:
        norm, shared = RMSNorm.specs(size) if head_norm else None, matrix(kv_heads * size, width)
        output = matrix(width, heads * size, gain=0.5, split="inputs", writes=True)
        biases = (vector(n * size, low=-0.1, high=0.1) if bias else None for n in (heads, kv_heads, kv_heads))
        return cls(matrix(heads * size, width), shared, shared, output, norm, norm, *biases)


def attention(
    p: Attention,
    x: Float[Array, "b t d"],
    cache: Cache,
    store: ArrayLike,
    places: Places,
    rotation: Rotation,
    forms: Forms,
    eps: float,
) -> tuple[Float[Array, "b t d"], Cache]:
    """Write these tokens' keys and values to one store of the cache, and attend to it."""
    size, projected = cache.keys.shape[-1], linears((p.query, x), (p.key, x), (p.value, x))
    q, k, v = (
        (z + (0 if bias is None else bias)).reshape(*x.shape[:2], -1, size)
        for z, bias in zip(projected, (p.query_bias, p.key_bias, p.value_bias), strict=True)
    )
    if p.query_norm and p.key_norm:
        q, k = rms_norm(p.query_norm, q, eps), rms_norm(p.key_norm, k, eps)
    q, k = rotation.apply(q), rotation.apply(k)
    if forms.training:
        y = attend_whole(q, k.astype(cache.keys.dtype), v.astype(cache.keys.dtype), places.spans)
    else:
        cache = cache.written(store, places.entry, k, v)
        assert cache.values is not None
        y = ops.attend(forms, q, cache.keys, cache.values, store, places.first, places.entry)
    return linear(p.output, y.reshape(*x.shape[:2], -1)), cache
