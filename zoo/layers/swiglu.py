"""The gated feed-forward layer of transformers."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo.pytree import pytree
from zoo.weights import Dense, linear, linears, matrix


@pytree
class SwiGLU:
    gate: Dense
    up: Dense
    down: Dense

    @classmethod
    def specs(cls, width: int, inner: int) -> Self:
        return cls(
            matrix(inner, width),
            matrix(inner, width),
            matrix(width, inner, gain=0.5, split="inputs", writes=True),
        )


def swiglu(p: SwiGLU, x: Float[Array, "*rows d"], limit: float | None = None) -> Float[Array, "*rows d"]:
    gate, up = linears((p.gate, x), (p.up, x))
    return linear(p.down, gated(gate, up, limit))


def gated(gate: Array, up: Array, limit: float | None) -> Array:
    if limit is not None:
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    return jax.nn.silu(gate) * up
