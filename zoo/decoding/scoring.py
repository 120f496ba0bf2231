"""Scoring texts of any length."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zoo.decoding.inputs import Decodable, per_row, prompt_rows, state_rows, tokenizer_of
from zoo.decoding.reading import read
from zoo.decoding.result import Score
from zoo.decoding.room import groups
from zoo.errors import ZooError
from zoo.placement.compiler import Clock


class _Window(NamedTuple):
    text: int
    before: tuple[int, ...]
    """Read, and not scored."""
    ids: list[int]


def score(model: Decodable, texts: Any, context: Any, state: Any) -> Score | list[Score]:
    rows, batched = prompt_rows(model, texts, "A text")
    contexts, each = ([[]], False) if context is None else prompt_rows(model, context, "The context")
    befores = (
        per_row(list(map(tuple, contexts)), len(rows), "context")
        if each
        else [tuple(contexts[0])] * len(rows)
    )
    network, clock, windows = model.network, Clock(), list[_Window]()
    (start,) = state_rows(model, state, 1, clock)
    used = start.length.item()
    for i, (ids, before) in enumerate(zip(rows, befores, strict=True)):
        if len(ids) < (1 if before or used else 2):
            raise ZooError(f"Text {i} has nothing to score: it needs two tokens, or one and a context.")
        windows += _windows(i, before, ids, None if used else network.config.context)

    # Windows of like length run together, and so do those that share a context, which is then read once.
    order = sorted(range(len(windows)), key=lambda i: (len(windows[i].before), windows[i].before))
    lengths, found = (
        [used + len(windows[i].before) + len(windows[i].ids) for i in order],
        dict[int, np.ndarray](),
    )
    for group in groups(network, order, lengths):
        distinct = list(dict.fromkeys(windows[i].before for i in group))
        primed, _ = read(network, list(map(list, distinct)), [start] * len(distinct), clock)
        states = dict(zip(distinct, primed, strict=True))
        _, logprobs = read(
            network,
            [windows[i].ids for i in group],
            [states[windows[i].before] for i in group],
            clock,
            scored=True,
        )
        found |= zip(group, logprobs, strict=True)

    parts = [list[np.ndarray]() for _ in rows]
    for i, window in enumerate(windows):
        parts[window.text].append(found[i] if window.before or used else found[i][1:])
    scores = list(
        map(partial(_summary, model), texts if batched else [texts], rows, map(np.concatenate, parts))
    )
    return scores if batched else scores[0]


def _summary(model: Decodable, text: Any, ids: list[int], logprobs: np.ndarray) -> Score:
    size, (own, best) = None, logprobs.T.copy()
    if isinstance(text, str):  # A first token may not have been scored, and may end inside a character.
        skipped = tokenizer_of(model).decode(ids[: -len(own)]).replace("\ufffd", "?")
        size = max(len(text.encode()) - len(skipped.encode()), 1)
    return Score(ids[-len(own) :], own, own == best, size)


def _windows(text: int, before: tuple[int, ...], ids: list[int], context: int | None) -> Iterator[_Window]:
    """One window if the context holds it all. Otherwise each later one starts half a context back."""
    if context is None:
        yield _Window(text, before, ids)
        return
    whole, at = [*before, *ids], len(before)
    while at < len(whole):
        start = 0 if at < context else at - max(context // 2, 1)
        end = max(start + context, at + 1)
        yield _Window(text, tuple(whole[start:at]), whole[at:end])
        at = end
