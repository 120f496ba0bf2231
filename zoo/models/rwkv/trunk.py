"""The skeleton that all RWKV versions share: embed, then a time mix and a channel mix per layer."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import Average, Home, empty_average
from pallas_kernels.backends import is_mosaic
from pallas_kernels.rules import standing_in
from zoo.errors import ZooError
from zoo.layers.kernels import Forms, Kernels
from zoo.layers.norms import LayerNorm, layer_norm
from zoo.layers.stack import run_stack
from zoo.layers.steering import Hooks
from zoo.layers.timeline import Timeline
from zoo.models.rwkv import v4, v5_v6, v7
from zoo.models.rwkv.config import RWKVConfig
from zoo.models.rwkv.mixing import Activations, ChannelMix, Context, Shifted, channel_mix
from zoo.pytree import pytree
from zoo.weights import Dense, embed, matrix, stacked, vector

_Carry = tuple[Activations, Activations, Any, Hooks]
_Shifts = tuple[Array, Array]


@pytree
class Block:
    time_norm: LayerNorm
    time: v4.TimeMix | v5_v6.TimeMix | v7.TimeMix
    channel_norm: LayerNorm
    channel: ChannelMix


@pytree
class Params:
    embedding: Dense
    embedding_norm: LayerNorm
    blocks: Block
    """Every leaf has the layers along its first axis."""
    final_norm: LayerNorm
    head: Dense
    tuned_state: Float[Array, "layers h v k"] | None


class Memory(NamedTuple):
    """The recurrent state, in float32."""

    time_shift: Float[Array, "layers b d"]
    wkv: Average | Float[Array, "layers b h v k"]
    channel_shift: Float[Array, "layers b d"]


def specs(config: RWKVConfig) -> Params:
    norm = LayerNorm.specs(config.width)
    version = {"4": v4, "7": v7}.get(config.version, v5_v6)
    block = Block(norm, version.TimeMix.specs(config), norm, ChannelMix.specs(config))
    table = matrix(config.vocab_size, config.width, gain=2)
    tuned = vector(config.layers, *config.state_shape) if config.tuned_state else None
    return Params(table, norm, stacked(config.layers, block), norm, table, tuned)


def init_memory(config: RWKVConfig, params: Params, batch: int) -> Memory:
    shape = (config.layers, batch, config.width)
    shift = jnp.zeros(shape, jnp.float32)
    if config.version == "4":
        return Memory(shift, empty_average(shape), shift)
    matrices = jnp.zeros((config.layers, batch, *config.state_shape), jnp.float32)
    return Memory(
        shift, matrices if params.tuned_state is None else matrices + params.tuned_state[:, None], shift
    )


def hidden(
    config: RWKVConfig,
    params: Params,
    tokens: Int[Array, "b t"],
    memory: Memory,
    timeline: Timeline,
    kernels: Kernels,
    hooks: Hooks,
) -> tuple[Activations, Memory, Hooks]:
    if config.tuned_state and timeline.resets is not None:
        raise ZooError("segment_ids resets the state to zero, and this checkpoint starts from a tuned state.")
    forms = kernels.for_length(tokens.shape[1])
    x = hooks.entering(layer_norm(params.embedding_norm, embed(params.embedding, tokens)))
    layers: Any = partial(_run_layers, config, forms)
    if tokens.size == 1 and is_mosaic(forms.layers):
        from zoo.models.rwkv import fused

        if fused.serves(params.blocks):
            layers = standing_in(partial(fused.run_layers, backend=forms.layers), layers)
    x, memory, hooks = layers(params.blocks, x, memory, timeline, hooks)
    return layer_norm(params.final_norm, x), memory, hooks


def _run_layers(
    config: RWKVConfig,
    forms: Forms,
    blocks: Block,
    x: Activations,
    memory: Memory,
    timeline: Timeline,
    hooks: Hooks,
) -> tuple[Activations, Memory, Hooks]:
    context = Context(config, timeline, forms)

    def block(p: Block, layer: Array, carry: _Carry, shifts: _Shifts) -> tuple[_Carry, _Shifts]:
        x, first_value, states, hooks = carry
        z, state = layer_norm(p.time_norm, x), Home(memory.wkv if forms.training else states, layer)
        before, time_shift = timeline.shift(z, shifts[0])
        match p.time:
            case v4.TimeMix():
                y, state = v4.time_mix(p.time, Shifted(z, before), state, context)
            case v5_v6.TimeMix():
                y, state = v5_v6.time_mix(p.time, Shifted(z, before), state, context)
            case v7.TimeMix():
                y, state, first_value = v7.time_mix(
                    p.time, Shifted(z, before), state, context, first_value, layer == 0
                )
        x += hooks.entering(y)
        z = layer_norm(p.channel_norm, x)
        before, channel_shift = timeline.shift(z, shifts[1])
        x, hooks = hooks.after(layer, x + hooks.entering(channel_mix(p.channel, Shifted(z, before), context)))
        return (x, first_value, None if forms.training else state.stack, hooks), (time_shift, channel_shift)

    start: _Carry = x, x, None if forms.training else memory.wkv, hooks
    (x, _, states, hooks), shifts = run_stack(
        block, blocks, start, (memory.time_shift, memory.channel_shift), forms
    )
    return x, memory if forms.training else Memory(shifts[0], states, shifts[1]), hooks
