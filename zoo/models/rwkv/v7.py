"""RWKV-7's time mix: each head's matrix decays, forgets along one key, and learns another."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid
from jaxtyping import Array, Bool, Float

from pallas_kernels import Home, Terms
from zoo.layers.low_rank import LowRank
from zoo.layers.norms import LayerNorm, layer_norm
from zoo.models.rwkv.config import RWKVConfig
from zoo.models.rwkv.mixing import HEAD_NORM_EPS, Activations, Context, Shifted
from zoo.pytree import pytree
from zoo.weights import Dense, linear, linears, matrix, vector

MIXES = "rwkvag"


@pytree
class TimeMix:
    mix: Float[Array, "r_w_k_v_a_g d"]
    receptance: Dense
    key: Dense
    value: Dense
    output: Dense
    decay: LowRank
    decay_bias: Float[Array, " d"]
    rate: LowRank
    rate_bias: Float[Array, " d"]
    residual: LowRank
    """How much of the first layer's value to take. The first layer's own is unused."""
    residual_bias: Float[Array, " d"]
    gate: LowRank
    removal_scale: Float[Array, " d"]
    rate_share: Float[Array, " d"]
    bonus: Float[Array, "h n"]
    norm: LayerNorm

    @classmethod
    def specs(cls, config: RWKVConfig) -> Self:
        d = config.width
        return cls(
            mix=vector(6, d),
            receptance=matrix(d, d),
            key=matrix(d, d),
            value=matrix(d, d),
            output=matrix(d, d, gain=0.5, split="inputs"),
            decay=LowRank.specs(d, config.decay_rank),
            decay_bias=vector(d, low=-6, high=1),
            rate=LowRank.specs(d, config.rate_rank),
            rate_bias=vector(d, low=-1, high=1),
            residual=LowRank.specs(d, config.value_rank),
            residual_bias=vector(d, low=-1, high=1),
            gate=LowRank.specs(d, config.gate_rank),
            removal_scale=vector(d, low=0.6, high=1),
            rate_share=vector(d, low=0.9, high=1.1),
            bonus=vector(config.heads, config.head_size, low=-0.1, high=0.1),
            norm=LayerNorm.specs(d),
        )


class HeadVectors(NamedTuple):
    """The parameters that `per_head` needs, in the shape of its other arguments."""

    decay_bias: Array
    rate_bias: Array
    residual_bias: Array
    removal_scale: Array
    rate_share: Array
    bonus: Array
    norm: LayerNorm

    @classmethod
    def of(cls, p: TimeMix) -> Self:
        return cls(*(getattr(p, name) for name in cls._fields))


def thin_paths(p: TimeMix) -> list[tuple[str, LowRank, Callable[[Array], Array]]]:
    """For the decay, rate, residual and gate: its mix, its matrices, and what lies between them."""
    return [("w", p.decay, jnp.tanh), ("a", p.rate, _same), ("v", p.residual, _same), ("g", p.gate, sigmoid)]


def time_mix(
    p: TimeMix,
    x: Shifted,
    state: Home,
    context: Context,
    first_value: Activations,
    is_first: Bool[Array, ""],
) -> tuple[Activations, Home, Activations]:
    """Also passes on `first_value`, the value that the first layer gave each token."""
    mixed, thin = dict(zip(MIXES, map(x.mix, p.mix), strict=True)), thin_paths(p)
    *lows, r, k, v = linears(
        *((path.down, mixed[name]) for name, path, _ in thin),
        (p.receptance, mixed["r"]),
        (p.key, mixed["k"]),
        (p.value, mixed["v"]),
    )
    ups = linears(*((path.up, between(low)) for (_, path, between), low in zip(thin, lows, strict=True)))
    first_value = jnp.where(is_first, v, first_value)
    y, state = context.around_wkv(per_head, HeadVectors.of(p), (r, k, v, first_value, *ups), state)
    return linear(p.output, y), state, first_value


def per_head(p: HeadVectors, rows: Sequence[Array], wkv: Callable[[Terms], Array]) -> Array:
    """All that lies between the matrices. The last axis of each array runs over one head."""
    r, k, v, first_value, decay, rate, residual, gate = rows
    log_decay, rate = -math.exp(-0.5) * sigmoid(p.decay_bias + decay), sigmoid(p.rate_bias + rate)
    removal = k * p.removal_scale
    removal *= lax.rsqrt(jnp.maximum((removal**2).sum(-1, keepdims=True), 1e-24))
    k *= 1 + (rate - 1) * p.rate_share
    v += (first_value - v) * sigmoid(p.residual_bias + residual)
    y = wkv(Terms(r, log_decay, k, v, a=-removal, b=removal * rate))
    return (layer_norm(p.norm, y, HEAD_NORM_EPS) + (r * k * p.bonus).sum(-1, keepdims=True) * v) * gate


def _same(x: Array) -> Array:
    return x
