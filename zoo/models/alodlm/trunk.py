"""The prelude, the looped core with its exit gate, and the coda. Passes count from 0 here."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from zoo.layers.cache import Cache, Places, place
from zoo.layers.kernels import Forms, Kernels
from zoo.layers.norms import RMSNorm, rms_norm
from zoo.layers.steering import Hooks
from zoo.layers.timeline import Timeline
from zoo.models.alodlm.config import ALoDLMConfig
from zoo.models.transformer.blocks import Activations, Blocks, Context, Flow, run_blocks
from zoo.pytree import pytree
from zoo.weights import Dense, embed, matrix, vector


@pytree
class Gate:
    weight: Float[Array, " d"]
    bias: Float[Array, " 1"]
    depth_bias: Float[Array, " depths"]


@pytree
class Params:
    embedding: Dense
    prelude: Blocks | None
    core: Blocks
    coda: Blocks | None
    final_norm: RMSNorm
    head: Dense
    gate: Gate


def specs(c: ALoDLMConfig) -> Params:
    table, bound = matrix(c.vocab_size, c.width, gain=2), c.width**-0.5
    gate = Gate(
        vector(c.width, low=-bound, high=bound),
        vector(1, low=-1, high=0),
        vector(c.max_depth, low=-1, high=0),
    )
    return Params(
        embedding=table,
        prelude=Blocks.specs(c, c.loop_start) if c.loop_start else None,
        core=Blocks.specs(c, c.core_layers),
        coda=Blocks.specs(c, c.layers - c.loop_end) if c.loop_end < c.layers else None,
        final_norm=RMSNorm.specs(c.width),
        head=table,
        gate=gate,
    )


def init_memory(c: ALoDLMConfig, params: Params, batch: int) -> Cache:
    return Cache.empty(c.stores, batch, c.kv_heads, c.head_size)


class Passes:
    """The parts of the network, for one set of rows. It exists only inside a traced call."""

    def __init__(self, config: ALoDLMConfig, params: Params, places: Places, forms: Forms) -> None:
        self.config, self.params, self.context = config, params, Context.of(config, places, forms)

    def only(self, rows: Array) -> "Passes":
        """With all other rows as padding."""
        places = self.context.places
        return Passes(
            self.config,
            self.params,
            places._replace(entry=jnp.where(rows, places.entry, -1)),
            self.context.forms,
        )

    def embed(self, tokens: Int[Array, "b t"], hooks: Hooks) -> Activations:
        return hooks.entering(embed(self.params.embedding, tokens))

    def prelude(self, tokens: Int[Array, "b t"], cache: Cache, hooks: Hooks) -> Flow:
        return self._run(self.params.prelude, (self.embed(tokens, hooks), cache, hooks), 0, 0)

    def core(self, flow: Flow, depth: ArrayLike) -> Flow:
        return self._run(self.params.core, flow, self.config.loop_start, self._first_core_store(depth))

    def looped(self, x: Activations, hooks: Hooks) -> Activations:
        """Turns the core's output into its next input."""
        return hooks.entering(self._norm(x))

    def coda(self, flow: Flow) -> Flow:
        """Final hidden vectors from the core's output. They are never fed back."""
        store = self._first_core_store(self.config.max_depth)
        x, cache, hooks = self._run(self.params.coda, flow, self.config.loop_end, store)
        return self._norm(x), cache, hooks

    def halting(self, final: Activations, depth: ArrayLike) -> Float[Array, "b t"]:
        """The probability of exiting after this pass, given that a row has not yet."""
        return jax.nn.sigmoid(self.gate_logits(final, depth))

    def gate_logits(self, final: Activations, depth: ArrayLike) -> Float[Array, "b t"]:
        gate = self.params.gate
        return (final * gate.weight).sum(-1) + gate.bias + gate.depth_bias[depth]

    def complete(self, cache: Cache, index: Int[Array, "b n"], passes: Int[Array, " b"]) -> Cache:
        """Give the entries at `index`, in the passes that were not run, the values of the last that was."""
        layers = jnp.arange(self.config.core_layers)[:, None, None]
        last = cache.read(self._first_core_store(jnp.maximum(passes - 1, 0))[:, None] + layers, index)

        def fill(depth: Array, cache: Cache) -> Cache:
            skipped = jnp.where(depth >= passes[:, None], index, -1)
            return cache.written(self._first_core_store(depth) + layers, skipped, *last)

        completed: Cache = lax.fori_loop(1, self.config.max_depth, fill, cache)
        return completed

    def _first_core_store(self, depth: ArrayLike) -> Array:
        return self.config.loop_start + jnp.asarray(depth, jnp.int32) * self.config.core_layers

    def _norm(self, x: Activations) -> Activations:
        return rms_norm(self.params.final_norm, x, self.config.norm_eps)

    def _run(self, blocks: Blocks | None, flow: Flow, layer: int, store: ArrayLike) -> Flow:
        return run_blocks(blocks, flow, layer, store, self.context) if blocks else flow


def hidden(
    config: ALoDLMConfig,
    params: Params,
    tokens: Int[Array, "b t"],
    cache: Cache,
    timeline: Timeline,
    kernels: Kernels,
    hooks: Hooks,
) -> Flow:
    """After all the passes. Only the last needs the coda."""
    places, cache = place(cache, timeline, tokens.shape[1])
    net = Passes(config, params, places, kernels.for_length(tokens.shape[1]))

    def loop(depth: Array, flow: Flow) -> Flow:
        x, cache, hooks = flow
        return net.core((jnp.where(depth > 0, net.looped(x, hooks), x), cache, hooks), depth)

    return net.coda(lax.fori_loop(0, config.max_depth, loop, net.prelude(tokens, cache, hooks)))


def every_depth(
    config: ALoDLMConfig,
    params: Params,
    tokens: Int[Array, "b t"],
    cache: Cache,
    timeline: Timeline,
    kernels: Kernels,
    hooks: Hooks,
) -> tuple[tuple[Float[Array, "depths b t d"], Float[Array, "depths b t 1"]], Cache, Hooks]:
    """`hidden` after each pass, with the halting probabilities."""
    places, cache = place(cache, timeline, tokens.shape[1])
    net = Passes(config, params, places, kernels.for_length(tokens.shape[1]))

    def loop(flow: Flow, depth: Array) -> tuple[Flow, tuple[Array, Array]]:
        flow = net.core(flow, depth)
        final, cache, hooks = net.coda(flow)
        return (net.looped(flow[0], hooks), cache, hooks), (final, net.halting(final, depth)[..., None])

    (_, cache, hooks), found = lax.scan(loop, net.prelude(tokens, cache, hooks), jnp.arange(config.max_depth))
    return found, cache, hooks
