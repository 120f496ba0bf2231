"""Embed, run the layers, normalise; and the draft block, whose cache every pass keeps filled."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from zoo.layers.cache import Places, place
from zoo.layers.kernels import Forms, Kernels
from zoo.layers.norms import rms_norm
from zoo.layers.steering import Hooks
from zoo.layers.timeline import Timeline
from zoo.models.glm.blocks import Activations, Blocks, Flow
from zoo.models.glm.config import GLMConfig
from zoo.models.glm.memory import Journal, Memory
from zoo.models.glm.params import Params
from zoo.weights import embed, linear

Tokens = Int[Array, "b t"]


def hidden(
    c: GLMConfig,
    params: Params,
    tokens: Tokens,
    memory: Memory,
    timeline: Timeline,
    kernels: Kernels,
    hooks: Hooks,
) -> tuple[Activations, Memory, Hooks]:
    flow = _read(c, params, tokens, memory, timeline, kernels, hooks, None)
    last = None if memory.last is None else timeline.shift(flow.x, memory.last[0])[1][None]
    return flow.x, flow.memory._replace(last=last), flow.hooks


def verify(
    c: GLMConfig,
    params: Params,
    tokens: Tokens,
    memory: Memory,
    timeline: Timeline,
    kernels: Kernels,
    hooks: Hooks,
) -> tuple[Activations, Memory, Journal]:
    flow = _read(c, params, tokens, memory, timeline, kernels, hooks, Journal.blank(c, *tokens.shape))
    assert flow.journal
    return flow.x, flow.memory, flow.journal._replace(hidden=flow.x)


def draft(
    c: GLMConfig,
    params: Params,
    tokens: Tokens,
    before: Activations,
    memory: Memory,
    timeline: Timeline,
    kernels: Kernels,
) -> tuple[Activations, Memory]:
    places, forms = place(memory.cache, timeline, tokens.shape[1])[0], kernels.for_length(tokens.shape[1])
    flow = _draft(c, params, tokens, Flow(before, memory, Hooks(), None), timeline, places, forms)
    return flow.x, flow.memory


def _read(
    c: GLMConfig,
    params: Params,
    tokens: Tokens,
    memory: Memory,
    timeline: Timeline,
    kernels: Kernels,
    hooks: Hooks,
    journal: Journal | None,
) -> Flow:
    (places, cache), forms = (
        place(memory.cache, timeline, tokens.shape[1]),
        kernels.for_length(tokens.shape[1]),
    )
    x = hooks.entering(embed(params.embedding, tokens))
    x = jnp.where(places.entry[..., None] < 0, 0, x)  # The CPU kernel skips rows of zeros.
    x = x[:, :, None].repeat(c.streams.count, 2) if c.streams else x
    flow = Flow(x, memory._replace(cache=cache), hooks, journal)
    flow = Blocks(c, params.layers, c.kinds, (), timeline, places, forms).run(flow)
    x = rms_norm(params.final_norm, flow.x.mean(2) if c.streams else flow.x, c.norm_eps)
    if memory.last is None or forms.training:
        return flow._replace(x=x)
    # Only what the draft block caches is used, so XLA drops its attention and its experts.
    before = Flow(timeline.shift(x, memory.last[0])[0], flow.memory, Hooks(), flow.journal)
    return _draft(c, params, tokens, before, timeline, places, forms)._replace(x=x, hooks=flow.hooks)


def _draft(
    c: GLMConfig,
    params: Params,
    tokens: Tokens,
    before: Flow,
    timeline: Timeline,
    places: Places,
    forms: Forms,
) -> Flow:
    """A token takes the place of the one before it, so a segment's first token has none."""
    p = params.draft
    assert p
    entry = jnp.where((places.entry >= 0) & (places.position > 0), places.entry - 1, -1)
    places = Places(entry, places.first, places.position - 1)
    halves = (p.token_norm, embed(params.embedding, tokens)), (p.hidden_norm, before.x)
    x = linear(forms.bind(p.join), jnp.concatenate([rms_norm(*half, c.norm_eps) for half in halves], -1))
    flow = Blocks(c, p.layers, c.draft_kinds, c.kinds, timeline, places, forms).run(before._replace(x=x))
    return flow._replace(x=rms_norm(p.final_norm, flow.x, c.norm_eps))
