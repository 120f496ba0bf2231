"""Speculative decoding: draft some tokens cheaply, and check them all in one pass.

A token is kept only if it is what plain decoding draws there, with the same key. So drafts change the
speed and nothing else. They are drawn with that key too, which makes the two agree more often.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.decoding.decoder import LONGEST_BLOCK, Draws, Rules
from zoo.decoding.result import Result
from zoo.decoding.tokens import Progress, TokenDecoder
from zoo.layers.cache import with_caches
from zoo.layers.steering import Hooks
from zoo.layers.timeline import Timeline
from zoo.models import Network, State
from zoo.placement.compiler import Program

Loop = tuple[Array, State, Float[Array, "b vocab"], Progress, Draws]


@dataclass(frozen=True, eq=False, repr=False)
class DraftedResult(Result):
    drafted_tokens: int
    """The drafts that the budget had room for."""
    accepted_tokens: int
    acceptance_rate: float


class DraftedDecoder(TokenDecoder):
    def _block(self, steps: np.int32) -> tuple[State, Progress, Draws]:
        drafts = self.settings[0].draft_tokens
        rounds = np.int32(max(int(steps) // (drafts + 1), 1))
        arguments = self.state, self._progress, self.rules, self.budget, rounds
        return _decode(self.clock, self.network, *arguments, drafts=drafts, top=self.top)

    def result(self, row: int, texts: list[str], **fields: Any) -> Result:
        drafted, accepted = np.asarray(self._progress.drafts)[row].tolist()
        rate = accepted / max(drafted, 1)
        return DraftedResult(**fields, drafted_tokens=drafted, accepted_tokens=accepted, acceptance_rate=rate)


def propose(
    network: Network,
    state: State,
    first: Int[Array, " b"],
    p: Progress,
    rules: Rules,
    room: Array,
    drafts: int,
) -> tuple[Int[Array, "b drafts"], Any]:
    """Guesses at the tokens after `first`, and the memory, whose caches they have written to."""
    drafting = network.family.drafting(network.config)
    assert drafting

    def guess(carry: tuple[Array, Array, Any], i: Array) -> tuple[tuple[Array, Array, Any], Array]:
        token, hidden, memory = carry
        timeline = Timeline.of(state.length + i, (i < room)[:, None])
        hidden, memory = drafting.draft(
            network.config, network.weights, token[:, None], hidden, memory, timeline, network.kernels
        )
        token = p._replace(generated=p.generated + i + 1).draw(network, rules, network.head(hidden[:, 0]))
        return (token, hidden, memory), token

    start = first, state.hidden[:, None], state.memory
    (_, _, memory), tokens = lax.scan(guess, start, jnp.arange(drafts, dtype=jnp.int32))
    return tokens.T, with_caches(state.memory, memory)


def _decode_block(
    network: Network,
    state: State,
    progress: Progress,
    rules: Rules,
    budget: Int[Array, " b"],
    rounds: Array,
    *,
    drafts: int,
    top: int | None,
) -> tuple[State, Progress, Draws]:
    """Each round gives a row from 1 to `drafts + 1` tokens."""
    drafting, config, rows = network.family.drafting(network.config), network.config, jnp.arange(len(budget))
    assert drafting

    def check(carry: tuple[Progress, Array, Draws], given: tuple[Array, Array, Array]) -> Any:
        (p, agreed, draws), (is_draft, fed, logits) = carry, given
        tokens, place = (
            jnp.where(is_draft, p.draw(network, rules, logits), fed),
            p.generated - progress.generated,
        )
        after, kept = p.taking(tokens, logits, rules, p.running(budget) & agreed & (tokens == fed))
        place, drawn = jnp.where(kept, place, LONGEST_BLOCK), Draws.of(tokens, logits, top)
        draws = jax.tree.map(lambda old, new: old.at[place, rows].set(new, mode="drop"), draws, drawn)
        return (after, kept, draws), kept

    def one_round(loop: Loop) -> Loop:
        i, state, logits, p, draws = loop
        first, room = p.draw(network, rules, logits), jnp.where(p.running(budget), budget - p.generated, 0)
        guesses, memory = propose(network, state, first, p, rules, room, drafts)
        fed, real = jnp.column_stack([first, guesses]), jnp.arange(drafts + 1) < room[:, None]
        timeline, hooks = Timeline.of(state.length, real), Hooks(network.steering)
        hidden, memory, journal = drafting.verify(
            config, network.weights, fed, memory, timeline, network.kernels, hooks
        )
        following = jnp.concatenate([logits[None], network.head(hidden).swapaxes(0, 1)])

        given = jnp.arange(drafts + 1) > 0, fed.T, following[:-1]
        (p, _, draws), kept = lax.scan(check, (p, room > 0, draws), given)
        count, timeline = kept.sum(0, dtype=jnp.int32), Timeline.of(state.length, kept.T)
        state = state.replace(
            memory=drafting.keep(config, memory, journal, timeline, network.kernels),
            hidden=timeline.shift(hidden, state.hidden)[1],
            length=state.length + count,
        )
        tally = jnp.column_stack([real[:, 1:].sum(1, dtype=jnp.int32) * kept[0], count - kept[0]])
        return i + 1, state, following[count, rows], p._replace(drafts=p.drafts + tally), draws

    blank = Draws.blank((LONGEST_BLOCK, len(budget)), top)
    start = jnp.int32(0), state, network.head(state.hidden), progress, blank
    end = lax.while_loop(lambda loop: (loop[0] < rounds) & loop[3].running(budget).any(), one_round, start)
    return end[1], end[3], end[4]


_decode = Program(_decode_block, donate=(1,))
