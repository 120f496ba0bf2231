"""Normalisation, always in float32."""

from typing import Self

from jax import lax
from jaxtyping import Array, Float

from zoo.pytree import pytree
from zoo.weights import vector


@pytree
class LayerNorm:
    scale: Float[Array, " d"]
    bias: Float[Array, " d"]

    @classmethod
    def specs(cls, width: int) -> Self:
        return cls(vector(width, low=0.8, high=1.2), vector(width, low=-0.1, high=0.1))


@pytree
class RMSNorm:
    scale: Float[Array, " d"]

    @classmethod
    def specs(cls, width: int) -> Self:
        return cls(vector(width, low=0.8, high=1.2))


def rms_norm(p: RMSNorm, x: Float[Array, "*rows d"], eps: float) -> Float[Array, "*rows d"]:
    return unit_rms(x, eps) * p.scale


def layer_norm(p: LayerNorm, x: Float[Array, "*rows d"], eps: float = 1e-5) -> Float[Array, "*rows d"]:
    return _standardize(x, eps) * p.scale + p.bias


def _standardize(x: Array, eps: float) -> Array:
    return unit_rms(x - x.mean(-1, keepdims=True), eps)


def unit_rms(x: Array, eps: float) -> Array:
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + eps)
