"""The passes of one step, and the commitments that they make. Axis w runs over the masked rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import Peaks, head_peaks, peaks
from zoo.decoding.decoder import Draws, Rules
from zoo.decoding.sampler import sample
from zoo.layers.cache import Cache
from zoo.layers.steering import Hooks
from zoo.models import Network
from zoo.models.alodlm.trunk import Passes


class Thresholds(NamedTuple):
    q: Float[Array, " b"]
    tau: Float[Array, " b"]
    position_penalty: Float[Array, " b"]


class Masked(NamedTuple):
    """A window's masked rows, from left to right."""

    rows: Int[Array, "b w"]
    slots: Int[Array, "b w"]
    """Their places in the output."""
    real: Bool[Array, "b w"]


class Verdict(NamedTuple):
    """What the passes decided for each masked row."""

    draws: Draws
    depth: Int[Array, "b w"]
    """The pass that committed it, counting from 1; 0 if none did."""
    first_halting: Float[Array, "b w"]


class _Loop(NamedTuple):
    x: Float[Array, "b rows d"]
    cache: Cache
    looping: Bool[Array, " b"]
    passes: Int[Array, " b"]
    survival: Float[Array, "b w"]
    verdict: Verdict
    finite: Bool[Array, ""]


def run_passes(
    network: Network,
    net: Passes,
    tokens: Int[Array, "b rows"],
    cache: Cache,
    masked: Masked,
    rules: Rules,
    limits: Thresholds,
    *,
    left1: bool,
    top: int | None,
) -> tuple[Verdict, Int[Array, " b"], Cache, Bool[Array, ""]]:
    """The verdict, each sequence's count of passes, the cache, and whether the logits were finite.

    A sequence that has stopped is padding in the passes that the others still need.
    """
    (batch, width), hooks = masked.rows.shape, Hooks(network.steering)
    each, columns = jnp.arange(batch)[:, None], jnp.arange(width)
    penalty = limits.position_penalty[:, None] * (masked.slots - masked.slots[:, :1])

    def one_pass(loop: _Loop) -> _Loop:
        depth, now, old = loop.passes.max(), net.only(loop.looping[:, None]), loop.verdict
        x, cache, _ = now.core((loop.x, loop.cache, hooks), depth)
        final, cache, _ = now.coda((x, cache, hooks))
        final, open_ = final[each, masked.rows], masked.real & (old.depth == 0) & loop.looping[:, None]

        asked = open_.argmax(1)[:, None] if left1 else columns[None]  # The rows that need logits.
        wanted = jnp.where(open_[..., None], final, 0)[each, asked]
        (best, entropy), draws = _choose(network, wanted, rules, masked.slots[each, asked], top)
        score = entropy + penalty
        commits = open_ & (columns == asked if left1 else score < limits.tau[:, None])

        halting = net.halting(final, depth)
        survival, left = loop.survival * (1 - halting), open_ & ~commits
        halted = jnp.where(left, 1 - survival, 0).sum(1) / jnp.maximum(left.sum(1), 1)
        stops = (depth + 1 == net.config.max_depth) | ~left.any(1) | (halted >= limits.q)
        barren = loop.looping & stops & (left == masked.real).all(1)
        commits |= barren[:, None] & (columns == jnp.where(left, score, jnp.inf).argmin(1)[:, None])

        verdict = Verdict(
            jax.tree.map(lambda new, kept: jnp.where(commits.T, new.T, kept.T).T, draws, old.draws),
            jnp.where(commits, depth + 1, old.depth),
            jnp.where(depth == 0, halting, old.first_halting),
        )
        injected = jnp.where(commits, masked.rows, x.shape[1])
        x = net.looped(x, hooks).at[each, injected].set(net.embed(best, hooks), mode="drop")
        finite = loop.finite & jnp.isfinite(entropy.sum() + halting.sum())
        return _Loop(x, cache, loop.looping & ~stops, loop.passes + loop.looping, survival, verdict, finite)

    counts, ones = jnp.zeros((batch, width), jnp.int32), jnp.ones((batch, width), jnp.float32)
    nothing = Verdict(Draws.blank((batch, width), top), counts, ones)
    start = _Loop(
        *net.prelude(tokens, cache, hooks)[:2],
        masked.real[:, 0],
        counts[:, 0],
        ones,
        nothing,
        jnp.array(True),
    )
    end = lax.while_loop(lambda loop: loop.looping.any(), one_pass, start)
    return end.verdict, end.passes, end.cache, end.finite


def _choose(
    network: Network, final: Float[Array, "b w d"], rules: Rules, slots: Int[Array, "b w"], top: int | None
) -> tuple[Peaks, Draws]:
    """The best tokens, which later passes see, and the drawn ones, which are committed."""
    bias, samples, backend = (
        rules.sampler.logit_bias,
        rules.sampler.temperature.any(),
        network.kernels.decode.peaks,
    )

    def draw(logits: Array, slots: Array) -> Array:
        return sample(rules.sampler, rules.keys_at(slots), logits)

    def from_logits() -> tuple[Peaks, Draws]:
        logits = network.head(final)
        found = peaks(logits, bias)
        tokens = lax.cond(samples, lambda: jax.vmap(draw, 1, 1)(logits, slots), lambda: found.best)
        return found, Draws.of(tokens, logits, top)

    def without_logits() -> tuple[Peaks, Draws]:
        found = head_peaks(final, network.family.head(network.params), bias, backend=backend)
        return found, Draws(found.best)

    if backend == "xla" or top is not None:
        return from_logits()
    chosen: tuple[Peaks, Draws] = lax.cond(samples, from_logits, without_logits)
    return chosen
