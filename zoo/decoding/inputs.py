"""Prompts and states as callers give them, turned into one checked entry per row."""

from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from zoo.errors import ZooError
from zoo.models import Defaults, Network, State
from zoo.models.state import as_words, check_fingerprint
from zoo.placement.compiler import Clock, Program
from zoo.placement.spreading import beside
from zoo.text.tokenizer import Tokenizer

T = TypeVar("T")


class Decodable(Protocol):
    """What decoding needs of a `Model`."""

    @property
    def network(self) -> Network: ...
    @property
    def tokenizer(self) -> Tokenizer | None: ...
    @property
    def defaults(self) -> Defaults: ...
    @property
    def fingerprint(self) -> int: ...


def is_listing(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def per_row(value: Any, rows: int, name: str) -> list[Any]:
    """`value` for each row, or its own entries if it is a list."""
    if not is_listing(value):
        return [value] * rows
    if len(value) != rows:
        raise ZooError(f"{name} has {len(value)} entries for {rows} prompt(s). Give one value, or one each.")
    return list(value)


def token_ids(ids: Any, vocab: int, name: str) -> list[int]:
    """A flat list of ids, all within the vocabulary."""
    try:
        array = np.asarray(ids)
    except ValueError:  # Ragged.
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ZooError(f"{name} must be a flat list of integer token ids, not {repr(ids)[:60]}.")
    if (outside := array[(array < 0) | (array >= vocab)]).size:
        raise ZooError(f"{name} has the id {outside[0]}, out of range for a vocabulary of {vocab}.")
    listed: list[int] = array.tolist()
    return listed


def tokenizer_of(model: Decodable) -> Tokenizer:
    if model.tokenizer is None:
        raise ZooError(
            f"This model has no tokenizer for its vocabulary of {model.network.config.vocab_size}. Name one "
            "with `tokenizer=` or --tokenizer: 'world', 'neox', 'bytes', a path or a Hub id. Token ids work "
            "without."
        )
    return model.tokenizer


def prompt_rows(model: Decodable, prompt: Any, name: str = "The prompt") -> tuple[list[list[int]], bool]:
    """Each row's ids, and whether `prompt` was a batch."""
    prompt = np.asarray(prompt) if isinstance(prompt, jax.Array) else prompt
    batched = is_listing(prompt) and len(prompt) > 0 and (isinstance(prompt[0], str) or is_listing(prompt[0]))

    def ids(row: Any) -> list[int]:
        if isinstance(row, str):
            return tokenizer_of(model).encode(row) if row else []
        return token_ids(row, model.network.config.vocab_size, f"{name}, if not a string,")

    return [ids(row) for row in (prompt if batched else [prompt])], batched


def state_rows(model: Decodable, state: Any, rows: int, clock: Clock) -> list[State]:
    """A one-row state for each row. `None` is the empty state, and a single row is forked."""
    state = empty_state(model, clock) if state is None else state
    given = list(state) if isinstance(state, State | list | tuple) else [state]
    fingerprint = as_words(model.fingerprint)
    if jax.tree.leaves(model.network.steering):
        fingerprint = _stamped(clock, model.network, fingerprint)
    for entry in given:
        if entry is None:
            raise ZooError(
                "A state in the list is None. A batch's results have states only with keep_state=True. "
                "For a row that starts afresh, give model.prefill([])."
            )
        if not isinstance(entry, State):
            raise ZooError(
                f"state must be a zoo.State, not {type(entry).__name__}. Read a file with zoo.load_state."
            )
        if len(entry) != 1:
            raise ZooError(f"Each state in a list must have one row, and one has {len(entry)}.")
        check_fingerprint(entry.fingerprint, fingerprint)
        if entry.capacity is not None and entry.length.item() > entry.capacity:
            raise ZooError(
                f"This state's cache was cut to {entry.capacity} of its {entry.length.item()} tokens."
            )
    given = beside(model.network, given)
    return per_row(given[0] if len(given) == 1 else given, rows, "state")


def for_each_state(rows: list[T], batched: bool, state: Any) -> tuple[list[T], bool]:
    """One prompt with several states is a batch."""
    count = len(state) if isinstance(state, State | list | tuple) else 1
    return (rows * count, True) if count > 1 and not batched else (rows, batched)


def empty_state(model: Decodable, clock: Clock) -> State:
    return _init_state(clock, model.network, as_words(model.fingerprint))


_init_state, _stamped = Program(Network.init_state), Program(Network.stamped)
