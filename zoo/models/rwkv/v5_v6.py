"""RWKV-5's time mix, a decaying matrix for each head, and RWKV-6's, whose mixes and decay vary."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import Home, Terms
from zoo.layers.low_rank import LowRank
from zoo.layers.norms import LayerNorm, layer_norm
from zoo.models.rwkv.config import RWKVConfig
from zoo.models.rwkv.mixing import HEAD_NORM_EPS, Activations, Context, Shifted
from zoo.pytree import pytree
from zoo.weights import Dense, linear, linears, matrix, thin_matrix, vector


@pytree
class Dynamics:
    """What v6 adds: low-rank functions of the input that move the five mixes and the decay."""

    mix: Float[Array, " d"]
    mix_down: Dense
    mix_up: Dense
    decay: LowRank

    @classmethod
    def specs(cls, config: RWKVConfig) -> Self:
        d, rank = config.width, config.mix_rank
        return cls(
            vector(d),
            thin_matrix(5 * rank, d),
            thin_matrix(5, d, rank, gain=0.1),
            LowRank.specs(d, config.decay_rank),
        )


@pytree
class TimeMix:
    mix: Float[Array, "w_k_v_r_g d"]
    """v5 has no mix for w, and v5.0 none for g."""
    receptance: Dense
    key: Dense
    value: Dense
    gate: Dense | None
    output: Dense
    decay: Float[Array, "h n"]
    bonus: Float[Array, "h n"]
    """Like `decay`, it is one number a head before v5.2."""
    norm: LayerNorm
    dynamics: Dynamics | None

    @classmethod
    def specs(cls, config: RWKVConfig) -> Self:
        d, gated, dynamic = config.width, config.version != "5.0", config.version == "6"
        per_head = 1 if config.version in ("5.0", "5.1") else config.head_size
        return cls(
            mix=vector(3 + gated + dynamic, d),
            receptance=matrix(d, d),
            key=matrix(d, d),
            value=matrix(d, d),
            gate=matrix(d, d) if gated else None,
            output=matrix(d, d, gain=0.5, split="inputs"),
            decay=vector(config.heads, per_head, low=-6, high=1),
            bonus=vector(config.heads, per_head),
            norm=LayerNorm.specs(d),
            dynamics=Dynamics.specs(config) if dynamic else None,
        )


def time_mix(p: TimeMix, x: Shifted, state: Home, context: Context) -> tuple[Activations, Home]:
    moved = None
    if p.dynamics is None:
        x_k, x_v, x_r, *x_g = map(x.mix, 1 - p.mix)
    else:
        x_w, x_k, x_v, x_r, *x_g = map(x.mix, _moved_shares(p.dynamics, p.mix, x))
        moved = linear(p.dynamics.decay.up, jnp.tanh(linear(p.dynamics.decay.down, x_w)))

    gating = [(p.gate, x_g[0])] if p.gate else []
    r, k, v, *gate = linears((p.receptance, x_r), (p.key, x_k), (p.value, x_v), *gating)
    bonus = jnp.exp(p.bonus) if context.config.log_bonus else p.bonus
    y, state = context.around_wkv(_per_head, (p.decay, bonus, p.norm), (r, k, v, moved, gate), state)
    return linear(p.output, y), state


def _per_head(constants: Any, rows: Any, wkv: Callable[[Terms], Array]) -> Array:
    (decay, bonus, norm), (r, k, v, moved, gate) = constants, rows
    y = wkv(Terms(r, -jnp.exp(decay if moved is None else decay + moved), k, v))
    y = layer_norm(norm, y + (r * bonus * k).sum(-1, keepdims=True) * v, HEAD_NORM_EPS)
    return y * jax.nn.silu(*gate) if gate else y


def _moved_shares(p: Dynamics, shares: Float[Array, "5 d"], x: Shifted) -> list[Activations]:
    pieces = jnp.split(jnp.tanh(linear(p.mix_down, x.mix(p.mix))), 5, axis=-1)
    return [shares[i] + linear(p.mix_up.part(i), piece) for i, piece in enumerate(pieces)]
