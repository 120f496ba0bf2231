"""A block of steps: laying out each window, caching its committed prefix, and sliding it on."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from zoo.decoding.decoder import LONGEST_BLOCK, Draws, Rules
from zoo.decoding.looped.passes import Masked, Thresholds, Verdict, run_passes
from zoo.layers.cache import Places
from zoo.models import Network, State
from zoo.models.alodlm import ALoDLMConfig
from zoo.models.alodlm.trunk import Passes


class Slots(NamedTuple):
    """Output slots. One whose depth is 0 is still masked."""

    verdict: Verdict
    step: Int[Array, "*slots"]
    """The step that committed it, counting from 1."""

    @classmethod
    def blank(cls, shape: tuple[int, int], top: int | None) -> Self:
        zeros = jnp.zeros(shape, jnp.int32)
        return cls(Verdict(Draws.blank(shape, top), zeros, zeros.astype(jnp.float32)), zeros)

    @property
    def run(self) -> Int[Array, " b"]:
        """How many are committed before the first masked one."""
        return (self.verdict.depth > 0).cumprod(1, dtype=jnp.int32).sum(1, dtype=jnp.int32)


class Progress(NamedTuple):
    """What passes from block to block, beside the state."""

    slots: Slots
    """The `window_size` slots after the cached ones. No later slot is committed."""
    generated: Int[Array, " b"]
    """Slots in the unbroken run, which the host has been given."""
    ended: Bool[Array, " b"]
    work: Int[Array, "b 4"]
    """Steps, passes, passes times rows, and slots cached."""
    finite: Bool[Array, ""]


class Block(NamedTuple):
    """The tokens that joined the unbroken run, and the work done by then, each `[n, b, ...]`."""

    slots: Slots
    work: Int[Array, "n b 4"]


def begin(network: Network, *, batch: int, window: int, top: int | None) -> Progress:
    zeros = jnp.zeros(batch, jnp.int32)
    return Progress(
        Slots.blank((batch, window), top), zeros, zeros > 0, jnp.zeros((batch, 4), jnp.int32), jnp.array(True)
    )


class _Window(NamedTuple):
    """One step's rows: the committed ones first and padding last, so that the mask is causal."""

    slots: Slots
    prefix: Int[Array, " b"]
    """The committed slots at its start, which this step caches."""
    size: Int[Array, " b"]
    tokens: Int[Array, "b rows"]
    places: Places
    masked: Masked


def _window(
    config: ALoDLMConfig,
    state: State,
    p: Progress,
    running: Bool[Array, " b"],
    budget: Int[Array, " b"],
    limits: Thresholds,
    left1: bool,
) -> _Window:
    """The committed prefix, and up to `window_size` slots more."""
    batch, width = p.slots.step.shape
    each = jnp.arange(batch)[:, None]
    longest_prefix = min(width, config.max_depth) if left1 else width  # In left1, a pass commits one slot.
    rows = jnp.arange(longest_prefix + width, dtype=jnp.int32)
    prefix = p.slots.run * running
    size = (prefix + jnp.minimum(width, budget - p.generated)) * running
    slots = jax.tree.map(lambda x: jnp.concatenate([x, jnp.zeros_like(x[:, :longest_prefix])], 1), p.slots)

    committed = slots.verdict.depth > 0
    order = jnp.argsort(~committed, axis=1, stable=True).astype(jnp.int32)
    # A single pass of left1 depends on no masked row but the first.
    computed = jnp.where(left1 & (limits.q == 0), jnp.minimum(size, prefix + 1), size)[:, None]
    index, first = state.length[:, None] + rows, state.memory.first.T
    places = Places(
        entry=jnp.where(rows < computed, index, -1),
        first=jnp.broadcast_to(first, index.shape),
        position=index[:, :1] - first + order,
    )
    tokens = jnp.where(committed, slots.verdict.draws.tokens, config.mask_token_id)[each, order]
    at = committed.sum(1, keepdims=True, dtype=jnp.int32) + rows[:width]
    masked = Masked(at, (p.generated - prefix)[:, None] + order[each, at], at < computed)
    return _Window(slots, prefix, size, tokens, places, masked)


def decode_block(
    network: Network,
    state: State,
    progress: Progress,
    rules: Rules,
    limits: Thresholds,
    budget: Int[Array, " b"],
    steps: Array,
    *,
    left1: bool,
    top: int | None,
) -> tuple[State, Progress, Block]:
    """Up to `steps` steps, or until some sequence has gained `LONGEST_BLOCK` tokens."""
    config: Any = network.config
    batch, width = progress.slots.step.shape
    each, columns = jnp.arange(batch)[:, None], jnp.arange(width, dtype=jnp.int32)

    def running(p: Progress) -> Bool[Array, " b"]:
        return ~p.ended & (p.generated < budget) & p.finite

    def step(loop: tuple[Array, State, Progress, Block]) -> tuple[Array, State, Progress, Block]:
        i, state, p, block = loop
        slots, prefix, size, tokens, places, masked = _window(
            config, state, p, running(p), budget, limits, left1
        )
        net = Passes(config, network.weights, places, network.kernels.decode)
        verdict, passes, cache, finite = run_passes(
            network, net, tokens, state.memory, masked, rules, limits, left1=left1, top=top
        )
        # The prefix is already in its place in the cache. The other rows will be overwritten.
        cache = net.complete(cache, jnp.where(columns < prefix[:, None], places.entry[:, :width], -1), passes)
        state = state.replace(memory=cache, length=state.length + prefix)

        work = p.work + jnp.stack([running(p), passes, passes * size, prefix], 1)
        new = Slots(verdict, jnp.broadcast_to(work[:, :1], (batch, width)))
        at = masked.slots - (p.generated - prefix)[:, None]
        slots = jax.tree.map(lambda x, y: x.at[each, at].set(y)[each, prefix[:, None] + columns], slots, new)
        joined = columns < (slots.run * running(p))[:, None]
        stopped = (joined & rules.stop_tokens[slots.verdict.draws.tokens]).cumsum(1) > 0
        target = (p.generated - progress.generated)[:, None] + columns
        block = jax.tree.map(
            lambda x, y: x.at[target, each].set(y, mode="drop"), block, Block(slots, work[:, None])
        )
        generated = p.generated + (joined & ~stopped).sum(1, dtype=jnp.int32)
        return i + 1, state, Progress(slots, generated, p.ended | stopped[:, -1], work, finite), block

    def goes_on(loop: tuple[Array, State, Progress, Block]) -> Bool[Array, ""]:
        i, _, p, _ = loop
        return (i < steps) & running(p).any() & ((p.generated - progress.generated).max() < LONGEST_BLOCK)

    shape = (LONGEST_BLOCK + width, batch)
    empty = Block(Slots.blank(shape, top), jnp.zeros((*shape, 4), jnp.int32))
    return lax.while_loop(goes_on, step, (jnp.int32(0), state, progress, empty))[1:]
