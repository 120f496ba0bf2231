"""Reading prompts of any length through a handful of compiled shapes, in bounded memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import row_max
from zoo.decoding.inputs import Decodable, for_each_state, prompt_rows, state_rows
from zoo.decoding.room import capacity_for, free_bytes, resized, room_left, rows_that_fit
from zoo.errors import ZooError
from zoo.models import Network, State, stack_states
from zoo.models.state import extended_history
from zoo.placement.compiler import Clock, Program
from zoo.placement.memory import pass_bytes

_WIDTHS = (16, 64, 128, 256, 512)
_WIDEST_ON_ACCELERATORS = 2048  # Unless scoring, which holds a pass's logits.
_PASS_COST = 48  # What a pass over the weights costs beyond its tokens, in tokens.
_LANES, _SHORT = 8, 64  # Rows with at most _SHORT tokens left share passes, _LANES at a time.
_SHARED_WIDTHS = (4, 8, 16, 32, 48, _SHORT)  # Padding costs most where every lane has it.


def prefill(model: Decodable, prompt: Any, state: Any) -> State:
    rows, _ = for_each_state(*prompt_rows(model, prompt), state)
    clock = Clock()
    states, _ = read(model.network, rows, state_rows(model, state, len(rows), clock), clock)
    return states[0] if len(states) == 1 else stack_states(states)


def read(
    network: Network,
    rows: Sequence[list[int]],
    states: Sequence[State],
    clock: Clock,
    *,
    scored: bool = False,
    room: int = 0,
) -> tuple[list[State], list[np.ndarray]]:
    """Each row's state after its ids and, if `scored`, each id's log-probability and the best one there.

    Caches get one capacity, with `room` to spare where the context allows.
    """
    current = [state.replace(origin=None) for state in states]
    longest = max(state.length.item() + len(ids) for state, ids in zip(states, rows, strict=True))
    room_left(network.config, longest)
    if capacity := capacity_for(network.config, longest + room):
        current = [resized(clock, network, state, capacity) for state in current]
    logprobs = [np.zeros((len(ids) * scored, 2), np.float32) for ids in rows]
    share = len(rows) > 1 and rows_that_fit(network, capacity) >= _LANES  # Each lane copies a state.
    wide = not scored and (free_bytes(network) or 0) > 2 * pass_bytes(network, _WIDEST_ON_ACCELERATORS)
    widths = _WIDTHS + (_WIDEST_ON_ACCELERATORS,) * wide
    for lanes, width, spans in _passes([len(ids) for ids in rows], share, widths):
        tokens, mask = np.zeros((lanes, width), np.int32), np.zeros((lanes, width), bool)
        for lane, (row, span) in enumerate(spans):
            ids = rows[row][span]
            tokens[lane, : len(ids)], mask[lane, : len(ids)] = ids, True
        before = [current[spans[lane % len(spans)][0]] for lane in range(lanes)]
        feed = _feed_in_place if capacity and lanes == 1 else _feed
        after, found, finite = feed(clock, network, before, tokens, mask, scored=scored)
        require_finite(finite)  # It also waits for the device, so that Ctrl-C leaves no work queued.
        for lane, (row, span) in enumerate(spans):
            current[row] = after[lane]
            if scored:
                logprobs[row][span] = np.asarray(found)[lane, mask[lane]]
    return [continued(old, new, ids) for old, new, ids in zip(states, current, rows, strict=True)], logprobs


def continued(before: State, after: State, ids: Sequence[int]) -> State:
    """`after`, with the records that only the host keeps brought up to date from `before`."""
    return after.replace(history=jax.device_put(extended_history(before.history, ids)), origin=before.origin)


def require_finite(finite: Any) -> None:
    if not finite:
        raise ZooError(
            "The model gave non-finite logits (NaN or infinity). Its weights or the state are damaged, "
            "or too large for float16: try dtype='float32'."
        )


def _passes(
    lengths: Sequence[int], share: bool, widths: Sequence[int]
) -> Iterator[tuple[int, int, list[tuple[int, slice]]]]:
    """Plan the passes: each one's lanes and width, and the row and ids in each lane that is used."""
    tails = []
    for row, length in enumerate(lengths):
        at = 0
        while length - at > _SHORT:
            width = max(w for w in widths if w <= length - at + _PASS_COST)
            width = min(w for w in widths if w >= min(width, length - at))
            yield 1, width, [(row, slice(at, at + width))]
            at += width
        if at < length:
            tails.append((length - at, row, slice(at, length)))
    tails.sort(reverse=True)
    while tails:
        longest, group = tails[0][0], tails[:_LANES]
        shared = _width_for(longest, _SHARED_WIDTHS)
        apart = sum(_PASS_COST + _width_for(size) for size, _, _ in group)
        together = share and _PASS_COST + _LANES * shared < apart
        lanes, width = (_LANES, shared) if together else (1, _width_for(longest))
        yield lanes, width, [(row, span) for _, row, span in tails[:lanes]]
        del tails[:lanes]


def _width_for(length: int, widths: Sequence[int] = _WIDTHS) -> int:
    return next(width for width in widths if width >= length)


def _feed_rows(
    network: Network,
    rows: Sequence[State],
    tokens: Int[Array, "b t"],
    mask: Bool[Array, "b t"],
    *,
    scored: bool,
) -> tuple[list[State], Float[Array, "b t 2"] | None, Bool[Array, ""]]:
    before = stack_states(rows)
    hidden, after = network.advance(tokens, before, mask)
    if not scored:
        return list(after), None, jnp.isfinite(after.hidden).all()
    logits = network.head(jnp.concatenate([before.hidden[:, None], hidden[:, :-1]], axis=1))
    best = row_max(logits)
    total = best + jnp.log(jnp.exp(logits - best).sum(-1, keepdims=True))
    logprobs = jnp.concatenate([jnp.take_along_axis(logits, tokens[..., None], -1), best], -1) - total
    return list(after), logprobs, (jnp.isfinite(logprobs[..., 0]) | ~mask).all()


_feed, _feed_in_place = Program(_feed_rows), Program(_feed_rows, donate=(1,))
