"""What the mixers of every version share, and the channel mix."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import Home
from zoo.layers import ops
from zoo.layers.kernels import Forms
from zoo.layers.timeline import Timeline
from zoo.models.rwkv.config import RWKVConfig
from zoo.pytree import pytree
from zoo.weights import Dense, linear, matrix, vector

HEAD_NORM_EPS = 64e-5  # Whatever the head size.

Activations = Float[Array, "b t d"]


class Context(NamedTuple):
    """What all the layers of one call have in common."""

    config: RWKVConfig
    timeline: Timeline
    forms: Forms

    def split_heads(self, x: Activations) -> Float[Array, "b t h n"]:
        return x.reshape(*x.shape[:-1], self.config.heads, -1)

    def around_wkv(
        self, per_head: Callable[..., Array], constants: Any, rows: Any, state: Home
    ) -> tuple[Activations, Home]:
        """`ops.around_wkv`, for `rows` whose heads are still joined."""
        constants = jax.tree.map(lambda x: x.reshape(self.config.heads, -1), constants)
        return ops.around_wkv(
            self.forms, per_head, constants, jax.tree.map(self.split_heads, rows), state, self.timeline
        )


class Shifted(NamedTuple):
    """A mixer's input: each token, and the token before it."""

    now: Activations
    before: Activations

    def mix(self, share: Array) -> Activations:
        """A blend with `share` of the token before. v4 and v5 store one minus this share."""
        return self.now + share * (self.before - self.now)


@pytree
class ChannelMix:
    """The feed-forward layer. Before v7, a receptance gates its output."""

    mix: Float[Array, "k_r d"]
    key: Dense
    value: Dense
    receptance: Dense | None

    @classmethod
    def specs(cls, config: RWKVConfig) -> Self:
        d, gated = config.width, config.version != "7"
        return cls(
            mix=vector(1 + gated, d),
            key=matrix(config.ffn_width, d),
            value=matrix(d, config.ffn_width, gain=0.5, split="inputs", sparse_input=True),
            receptance=matrix(d, d) if gated else None,
        )


def squared_relu(x: Array) -> Array:
    return jnp.maximum(x, 0) ** 2


def channel_mix(p: ChannelMix, x: Shifted, context: Context) -> Activations:
    shares = p.mix if context.config.version in ("6", "7") else 1 - p.mix
    y = linear(p.value, squared_relu(linear(p.key, x.mix(shares[0]))))
    return y if p.receptance is None else y * jax.nn.sigmoid(linear(p.receptance, x.mix(shares[1])))
