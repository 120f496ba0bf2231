"""Choosing the next token, on the device. Settings are arrays, so only pruning one causes a compile."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from pallas_kernels import row_max

_GROUP = 256


class Sampler(NamedTuple):
    temperature: Float[Array, " b"]
    top_k: Int[Array, " b"] | None
    top_p: Float[Array, " b"] | None
    min_p: Float[Array, " b"]
    presence_penalty: Float[Array, " b"]
    frequency_penalty: Float[Array, " b"]
    penalty_decay: Float[Array, " b"]
    logit_bias: Float[Array, " vocab"]

    def pruned(self) -> "Sampler":
        """Without the cuts that no row makes. A GPU cannot skip one without waiting for the host."""
        assert self.top_k is not None and self.top_p is not None
        top_k, top_p = ((used & (self.temperature > 0)).any() for used in (self.top_k > 0, self.top_p < 1))
        return self._replace(top_k=self.top_k if top_k else None, top_p=self.top_p if top_p else None)


class Counts(NamedTuple):
    """The tokens generated in this call. Their counts decay; that they were seen does not."""

    seen: Bool[Array, "b vocab"]
    decayed: Float[Array, "b vocab"]

    def add(self, tokens: Int[Array, " b"], sampler: Sampler) -> "Counts":
        chosen = jnp.arange(self.seen.shape[1]) == tokens[:, None]
        return Counts(self.seen | chosen, self.decayed * sampler.penalty_decay[:, None] + chosen)


def sample(
    s: Sampler,
    keys: PRNGKeyArray,
    logits: Float[Array, "b vocab"],
    counts: Counts | None = None,
    *,
    tempers_first: bool = False,
) -> Int[Array, " b"]:
    """Bias, penalties, top-k, top-p, min-p, then temperature, unless that comes before the cuts.

    A cut keeps the ties at its edge.
    """
    penalty = (
        s.presence_penalty[:, None] * counts.seen + s.frequency_penalty[:, None] * counts.decayed
        if counts
        else 0
    )
    # Computed once: were it redone with other rounding, the best token's gap might not be zero.
    scores = lax.optimization_barrier(logits + s.logit_bias - penalty)
    gap = jnp.abs(row_max(scores) - scores)
    bits = lax.bitcast_convert_type(gap, jnp.uint32)  # Non-negative floats sort as their bits do.
    greedy = s.temperature == 0

    keep = jnp.ones(gap.shape, bool)
    if s.top_k is not None:
        keep = _cut(bits, jnp.ones_like(gap), s.top_k.astype(gap.dtype), (s.top_k > 0) & ~greedy)
    tempered = jnp.where(greedy[:, None], gap == 0, jnp.exp(-gap / s.temperature[:, None]))
    odds = jnp.where(keep, tempered if tempers_first else jnp.exp(-gap), 0)
    if s.top_p is not None:
        keep &= _cut(bits, odds, s.top_p * odds.sum(-1), (s.top_p < 1) & ~greedy)
    keep &= odds >= s.min_p[:, None]
    return jax.vmap(_draw)(keys, keep * tempered, greedy)


def _cut(
    bits: UInt32[Array, "b vocab"],
    weights: Float[Array, "b vocab"],
    goal: Float[Array, " b"],
    wanted: Bool[Array, " b"],
) -> Bool[Array, "b vocab"]:
    """The fewest best tokens whose weights reach `goal`."""
    everything = ~jnp.zeros(goal.shape, jnp.uint32)

    def if_wanted(width: int) -> Array:
        edge: Array = lax.cond(
            wanted.any(), partial(_edge, width=width), lambda *_: everything, bits, weights, goal
        )
        return edge

    # A CPU pays for each comparison, and an accelerator for each round.
    always = partial(_edge, bits, weights, goal, width=4, unroll=True)
    edge = lax.platform_dependent(cpu=partial(if_wanted, 1), cuda=always, default=partial(if_wanted, 4))
    return bits <= jnp.where(wanted, edge, everything)[:, None]


def _edge(
    bits: Array, weights: Array, goal: Array, *, width: int, unroll: bool = False
) -> UInt32[Array, " b"]:
    """The least `bits` that a cut must keep, found `width` bits a round: a sort is 40 times slower."""

    def add(xs: tuple[Array, ...], ys: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(map(jnp.add, xs, ys))

    def refine(edge: Array, shift: Array) -> tuple[Array, None]:
        below = tuple(
            jnp.where(bits < edge[:, None] + (digit << shift), weights, 0) for digit in range(1, 2**width)
        )
        totals = lax.reduce(below, (jnp.float32(0),) * len(below), add, (1,))
        return edge + (sum((total < goal).astype(jnp.uint32) for total in totals) << shift), None

    shifts = jnp.arange(0, 32, width, dtype=jnp.uint32)
    return lax.scan(refine, jnp.zeros(goal.shape, jnp.uint32), shifts, reverse=True, unroll=unroll)[0]


def _draw(key: PRNGKeyArray, weights: Float[Array, " vocab"], greedy: Bool[Array, ""]) -> Int[Array, ""]:
    """Draw a group, then a token in it, which takes far fewer random numbers than one per token."""
    groups = jnp.pad(weights, (0, -len(weights) % _GROUP)).reshape(-1, _GROUP)
    noise = jnp.where(greedy, 0, jax.random.gumbel(key, (len(groups) + _GROUP,), jnp.float32))
    totals = groups.sum(-1)
    group = jnp.argmax(jnp.log(jnp.where(greedy, totals > 0, totals)) + noise[_GROUP:])
    return (group * _GROUP + jnp.argmax(jnp.log(groups[group]) + noise[:_GROUP])).astype(jnp.int32)
