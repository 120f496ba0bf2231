"""A stack of pre-norm transformer layers."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from zoo.layers.attention import Attention, attention
from zoo.layers.cache import Cache, Places
from zoo.layers.kernels import Forms
from zoo.layers.norms import RMSNorm, rms_norm
from zoo.layers.rope import Rotation
from zoo.layers.stack import run_stack
from zoo.layers.steering import Hooks
from zoo.layers.swiglu import SwiGLU, swiglu
from zoo.models.transformer.config import TransformerConfig
from zoo.pytree import pytree
from zoo.weights import stacked

Activations = Float[Array, "b t d"]
Flow = tuple[Activations, Cache, Hooks]


@pytree
class Blocks:
    """Every leaf has the layers along its first axis."""

    attention_norm: RMSNorm
    attention: Attention
    ffn_norm: RMSNorm
    ffn: SwiGLU

    @classmethod
    def specs(cls, c: TransformerConfig, layers: int) -> Self:
        norm, mixer = (
            RMSNorm.specs(c.width),
            Attention.specs(c.width, c.heads, c.kv_heads, c.head_size, head_norm=c.head_norm),
        )
        return stacked(layers, cls(norm, mixer, norm, SwiGLU.specs(c.width, c.ffn_width)))


class Context(NamedTuple):
    """What all the layers of one call have in common."""

    config: TransformerConfig
    places: Places
    rotation: Rotation
    forms: Forms

    @classmethod
    def of(cls, config: TransformerConfig, places: Places, forms: Forms) -> Self:
        return cls(config, places, config.rope.rotation(places.position, config.head_size), forms)


def run_blocks(
    blocks: Blocks, flow: Flow, first_layer: int, first_store: ArrayLike, context: Context
) -> Flow:
    """Block i is the layer `first_layer + i`, and uses the store `first_store + i`."""
    (config, places, rotation, forms), (x, cache, hooks) = context, flow

    def block(p: Blocks, i: Array, flow: Flow, _: None) -> tuple[Flow, None]:
        x, cache, hooks = flow
        z, store = rms_norm(p.attention_norm, x, config.norm_eps), first_store + i.astype(jnp.int32)
        y, cache = attention(p.attention, z, cache, store, places, rotation, forms, config.norm_eps)
        x += hooks.entering(y)
        x += hooks.entering(swiglu(p.ffn, rms_norm(p.ffn_norm, x, config.norm_eps)))
        x, hooks = hooks.after(first_layer + i, x)
        return (x, cache, hooks), None

    # Padding stays zero through every layer, and the CPU kernel skips rows of zeros.
    x = jnp.where(places.entry[..., None] < 0, 0, x)
    return run_stack(block, blocks, (x, cache.resized(0) if forms.training else cache, hooks), None, forms)[0]
