"""RWKV-4's time mix: each channel is a softmax average of its past values."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import Home, wkv4
from zoo.models.rwkv.config import RWKVConfig
from zoo.models.rwkv.mixing import Activations, Context, Shifted
from zoo.pytree import pytree
from zoo.weights import Dense, linear, linears, matrix, vector


@pytree
class TimeMix:
    mix: Float[Array, "r_k_v d"]
    receptance: Dense
    key: Dense
    value: Dense
    output: Dense
    decay: Float[Array, " d"]
    bonus: Float[Array, " d"]

    @classmethod
    def specs(cls, config: RWKVConfig) -> Self:
        d = config.width
        return cls(
            mix=vector(3, d),
            receptance=matrix(d, d),
            key=matrix(d, d),
            value=matrix(d, d),
            output=matrix(d, d, gain=0.5, split="inputs"),
            decay=vector(d, low=-5, high=3),
            bonus=vector(d, low=-2, high=0),
        )


def time_mix(p: TimeMix, x: Shifted, state: Home, context: Context) -> tuple[Activations, Home]:
    x_r, x_k, x_v = map(x.mix, 1 - p.mix)
    r, k, v = linears((p.receptance, x_r), (p.key, x_k), (p.value, x_v))
    y, average = wkv4(
        k,
        v,
        state.read(),
        log_decay=-jnp.exp(p.decay),
        bonus=p.bonus,
        mask=context.timeline.mask,
        resets=context.timeline.resets,
    )
    return linear(p.output, jax.nn.sigmoid(r) * y), state.written(average)
