"""What a model remembers of the tokens it has read."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt32

from zoo.errors import ZooError
from zoo.layers.cache import capacity_of, map_caches
from zoo.pytree import pytree
from zoo.weights.sharding import DATA, MODEL, divided

_PRIME, _BASE = 2**61 - 1, 0x1D2B_5F93_A7C4_E681


@pytree
class State:
    """A batch of independent rows. It is a value: nothing changes one, so reusing it forks it."""

    memory: Any
    """The family's own arrays, each `[layers, batch, ...]`."""
    hidden: Float[Array, "b d"]
    """The last token's final hidden vector, so that the next prompt may be empty."""
    length: Int[Array, " b"]
    fingerprint: UInt32[Array, "b 2"]
    """Of the checkpoint and the steering that made it."""
    history: UInt32[Array, "b 2"]
    """A hash of the ids read, by which `chat` knows a conversation. `forward` does not extend it."""
    origin: Any = None
    """For rows that began from a state-tuning file, that first memory; zeros in other rows."""

    def __len__(self) -> int:
        return self.hidden.shape[0]

    def __getitem__(self, rows: int | slice | Sequence[int]) -> "State":
        """One row, or several, as a state. `state[[0, 0, 0]]` forks row 0."""
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        return map_rows(lambda axis, x: jnp.take(x, chosen, axis), self)

    def __iter__(self) -> Iterator["State"]:
        return iter([self] if len(self) == 1 else (self[i] for i in range(len(self))))

    def __repr__(self) -> str:
        return f"State(length={self.length})"

    @property
    def capacity(self) -> int | None:
        """The tokens that its cache can hold. A recurrent state has no limit."""
        return capacity_of(self.memory)

    def resized(self, capacity: int, dtype: DTypeLike | None = None) -> Self:
        """With room for `capacity` tokens in any cache. Those already read must fit."""
        used = 0 if isinstance(self.length, jax.core.Tracer) else np.asarray(self.length).max()
        if self.capacity is not None and not (isinstance(capacity, int | np.integer) and capacity >= used):
            raise ZooError(f"This state needs a capacity of {used} tokens or more, not {capacity!r}.")
        return self.replace(memory=map_caches(lambda cache: cache.resized(capacity, dtype), self.memory))

    def shardings(self, mesh: jax.sharding.Mesh) -> "State":
        """The memory is divided by row, and by head where it has heads."""

        def memory(x: Any) -> Any:
            return divided(mesh, x.shape, {1: DATA} | ({2: MODEL} if x.ndim == 5 else {}))

        whole: State = jax.tree.map(lambda x: divided(mesh, x.shape, {}), self)
        return whole.replace(
            memory=jax.tree.map(memory, self.memory), origin=jax.tree.map(memory, self.origin)
        )

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def map_rows(function: Callable[..., Any], *states: State) -> State:
    """Combine the states' leaves by `function(batch_axis, *leaves)`."""
    axes = State(1, 0, 0, 0, 0, None if states[0].origin is None else 1)  # type: ignore[arg-type]
    mapped: State = jax.tree.map(
        lambda axis, *trees: jax.tree.map(lambda *leaves: function(axis, *leaves), *trees), axes, *states
    )
    return mapped


def stack_states(states: Iterable[State]) -> State:
    """Join the rows of several states of one model into one batch."""
    states = list(states)
    if not states or not all(isinstance(state, State) for state in states):
        raise ZooError(
            "stack_states needs one or more states. A batch's results have them with keep_state=True."
        )
    if len({row_layout(state) for state in states}) > 1:
        raise ZooError("These states come from models of different shapes and cannot be stacked.")
    if len({frozenset(s.hidden.devices()) for s in states if _is_placed(s.hidden)}) > 1:
        states = jax.device_get(states)
    capacity = max(state.capacity or 0 for state in states)
    states = [state if state.capacity in (None, capacity) else state.resized(capacity) for state in states]
    if any(state.origin is not None for state in states):
        states = [s.replace(origin=s.origin or jax.tree.map(jnp.zeros_like, s.memory)) for s in states]
    return map_rows(lambda axis, *leaves: jnp.concatenate(leaves, axis), *states)


def _is_placed(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def row_layout(state: State) -> tuple[tuple[int, ...], ...]:
    """The shapes of a state without its batch size and capacity. States of one model agree on it."""
    arrays = map_caches(lambda cache: jax.eval_shape(lambda x: x.resized(0), cache), state.memory)
    memory = (x.shape[:1] + x.shape[2:] for x in jax.tree.leaves(arrays))
    return state.hidden.shape[1:], *memory


def check_fingerprint(found: Any, wanted: Any) -> None:
    """The first word is the checkpoint's alone, and the second has any steering in it."""
    found, wanted = np.asarray(found), np.asarray(wanted)
    if found.shape[1:] != (2,) or not len(found) or (found[:, 0] != wanted[0, 0]).any():
        raise ZooError("This state comes from another model. A state suits only the checkpoint that made it.")
    if (found != wanted).any():
        raise ZooError(
            "This state was made under another steering or ablation, which shaped all that it holds. "
            "Read the prompt again with this model."
        )


def fingerprint_of(*values: object) -> int:
    """For weights that no checkpoint holds, from the plain values that they were made from."""
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:8], "big")


def as_words(number: int) -> Any:
    """A 64-bit number as a state's row holds it."""
    return np.array([divmod(number, 2**32)], np.uint32)


def extended_history(history: Any, ids: Iterable[int]) -> Any:
    """One row's `history` after `ids`. How the ids were split over calls makes no difference."""
    ((high, low),) = np.asarray(history).tolist()
    value = high << 32 | low
    for token in ids:
        value = (value * _BASE + token + 1) % _PRIME
    return as_words(value)
