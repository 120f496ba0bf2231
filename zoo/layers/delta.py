"""Kimi delta attention (KDA): a short convolution, then a delta rule with a decay for each channel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels import Home, Terms
from zoo.layers import ops
from zoo.layers.kernels import Forms
from zoo.layers.low_rank import LowRank
from zoo.layers.norms import RMSNorm, rms_norm
from zoo.layers.timeline import Timeline
from zoo.pytree import pytree
from zoo.weights import Dense, linear, linears, matrix, thin_matrix, vector


@dataclass(frozen=True)
class DeltaSizes:
    heads: int
    size: int
    taps: int
    fastest_decay: float
    """Minus the lowest log decay."""


@pytree
class Delta:
    query: Dense
    key: Dense
    value: Dense
    taps: Float[Array, "q_k_v taps h*k"]
    """The last meets the current token."""
    decay: LowRank
    decay_bias: Float[Array, " h*k"]
    log_decay_scale: Float[Array, " h"]
    rate: Dense
    gate: LowRank
    norm: RMSNorm
    output: Dense

    @classmethod
    def specs(cls, sizes: DeltaSizes, width: int) -> Self:
        inner = sizes.heads * sizes.size
        wide, thin = matrix(inner, width), LowRank.specs(width, sizes.size, inner)
        return cls(
            query=wide,
            key=wide,
            value=wide,
            taps=vector(3, sizes.taps, inner, low=-1),
            decay=thin,
            decay_bias=vector(inner, low=-6),
            log_decay_scale=vector(sizes.heads, low=-0.5, high=0.5),
            rate=thin_matrix(sizes.heads, width),
            gate=thin,
            norm=RMSNorm.specs(sizes.size),
            output=matrix(width, inner, gain=0.5, split="inputs", writes=True),
        )


class DeltaMemory(NamedTuple):
    recent: Float[Array, "layers b taps-1 3*h*k"]
    """The convolution's last inputs."""
    matrices: Float[Array, "layers b h v k"]

    @classmethod
    def empty(cls, sizes: DeltaSizes, layers: int, batch: int) -> Self:
        heads, size = sizes.heads, sizes.size
        shapes = (sizes.taps - 1, 3 * heads * size), (heads, size, size)
        return cls(*(jnp.zeros((layers, batch, *shape), jnp.float32) for shape in shapes))


class DeltaInputs(NamedTuple):
    """All that some tokens do to a layer's memory."""

    unconvolved: Float[Array, "b t 3*h*k"]
    terms: Terms

    @classmethod
    def blank(cls, sizes: DeltaSizes, *rows: int) -> Self:
        term = jnp.zeros((*rows, sizes.heads, sizes.size), jnp.float32)
        return cls(jnp.zeros((*rows, 3 * sizes.heads * sizes.size), jnp.float32), Terms(*[term] * 6))


def delta_attention(
    p: Delta,
    x: Float[Array, "b t d"],
    memory: DeltaMemory,
    layer: Array,
    timeline: Timeline,
    sizes: DeltaSizes,
    forms: Forms,
    eps: float,
) -> tuple[Float[Array, "b t d"], DeltaMemory, DeltaInputs]:
    def heads(z: Array) -> Array:
        return z.reshape(*z.shape[:-1], sizes.heads, sizes.size)

    inward = p.rate, p.decay.down, p.gate.down, p.query, p.key, p.value
    rate, low_decay, low_gate, *wide = linears(*((weight, x) for weight in inward))
    decay, gate = linears((p.decay.up, low_decay), (p.gate.up, low_gate))
    z = jnp.concatenate(wide, -1)
    recent, matrices = (Home(stack, layer) for stack in memory)
    window, last = timeline.window(z, recent.read())
    constants = _Constants(
        [[heads(tap) for tap in taps] for taps in p.taps],
        heads(p.decay_bias),
        jnp.exp(p.log_decay_scale)[:, None],
        jnp.broadcast_to(p.norm.scale, (sizes.heads, sizes.size)),
    )
    pasts = [[heads(part) for part in jnp.split(past, 3, -1)] for past in window]
    rows = _Rows(list(zip(*pasts, strict=True)), rate[..., None], heads(decay), heads(gate))

    def per_head(c: _Constants, rows: _Rows, wkv: Callable[[Terms], Array]) -> Array:
        y = wkv(_terms(c, rows, sizes))
        return rms_norm(RMSNorm(c.norm), y, eps) * jax.nn.sigmoid(rows.gate)

    y, matrices = ops.around_wkv(forms, per_head, constants, rows, matrices, timeline)
    memory = DeltaMemory(recent.written(last).stack, matrices.stack)
    return linear(p.output, y), memory, DeltaInputs(z, _terms(constants, rows, sizes))


class _Constants(NamedTuple):
    taps: list[list[Array]]
    decay_bias: Array
    decay_scale: Array
    norm: Array


class _Rows(NamedTuple):
    pasts: list[tuple[Array, ...]]
    """For the query, the key and the value, what each tap meets."""
    rate: Array
    decay: Array
    gate: Array


def _terms(c: _Constants, rows: _Rows, sizes: DeltaSizes) -> Terms:
    def unit(z: Array) -> Array:
        return z * lax.rsqrt((z**2).sum(-1, keepdims=True) + 1e-6)

    q, k, v = (
        jax.nn.silu(reduce(jnp.add, map(jnp.multiply, *each)))
        for each in zip(rows.pasts, c.taps, strict=True)
    )
    q, k, rate = unit(q) * sizes.size**-0.5, unit(k), jax.nn.sigmoid(rows.rate)
    g = -sizes.fastest_decay * jax.nn.sigmoid(c.decay_scale * (rows.decay + c.decay_bias))
    return Terms(q, g, rate * k, v, a=k * jnp.exp(g), b=-rate * k)


def remember(
    inputs: DeltaInputs, memory: DeltaMemory, layer: Array, timeline: Timeline, forms: Forms
) -> DeltaMemory:
    """The memory after some tokens whose inputs were noted."""
    recent, matrices = (Home(stack, layer) for stack in memory)
    recent = recent.written(timeline.window(inputs.unconvolved, recent.read())[1])
    return DeltaMemory(recent.stack, ops.wkv(forms, inputs.terms, matrices, timeline)[1].stack)
