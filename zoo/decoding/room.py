"""Room in a model's context, and in the cache that holds it."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from zoo.errors import ZooError
from zoo.models import Config, Network, State
from zoo.placement.compiler import Clock, Program
from zoo.placement.devices import device_of

T = TypeVar("T")

_LEAST_CAPACITY = 256
_MOST_ROWS = 256
_HOST_ROWS, _HOST_BYTES = 64, 2**31  # For a device that reports no size, such as a CPU.


def room_left(config: Config, used: int, budget: int | None = None) -> int | None:
    """The tokens that can follow `used`, if there is a limit. It raises unless those and `budget` fit."""
    if config.context is None:
        return None
    if used + (budget or 0) > config.context:
        more = f", and max_new_tokens is {budget}, which makes {used + budget}" if budget else ""
        cure = "Lower max_new_tokens, or leave it unset" if used < config.context else "Shorten the prompt"
        raise ZooError(
            f"The prompt, with any state, has {used} tokens{more}. "
            f"This model's context holds {config.context}. {cure}."
        )
    return config.context - used


def capacity_for(config: Config, tokens: int) -> int:
    """The cache size to compile for: a power of two, or the whole context. It is 0 without a cache."""
    return min(max(_LEAST_CAPACITY, 1 << (int(tokens) - 1).bit_length()), config.context or 0)


def resized(clock: Clock, network: Network, state: State, capacity: int) -> State:
    """A copy of a state with a cache, which the caller may then donate."""
    return _resized(clock, network, state, capacity=capacity)


def free_bytes(network: Network) -> int | None:
    """What the weights leave of a device's pool, if it has one."""
    if not (limit := (device_of(network).memory_stats() or {}).get("bytes_limit")):
        return None
    held = (
        x for x in jax.tree.leaves(network) if isinstance(x, jax.Array) and x.sharding.memory_kind == "device"
    )
    return int(limit - sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in held))


def rows_that_fit(network: Network, tokens: int) -> int:
    """How many rows of this length may run together: a power of two, and at least 1.

    Their states get a quarter of what the weights leave free, since joining, growing and parting
    them each make a copy.
    """
    allowed, most = (
        (_HOST_BYTES, _HOST_ROWS) if (free := free_bytes(network)) is None else (free // 4, _MOST_ROWS)
    )
    rows = min(allowed // network.state_bytes(capacity_for(network.config, tokens)), most)
    return 1 << (max(rows, 1).bit_length() - 1)


def groups(network: Network, rows: Sequence[T], lengths: Sequence[int]) -> Iterator[list[T]]:
    """`rows` in order, in batches that fit even if each reaches its entry in `lengths`."""
    group, longest = [rows[0]], lengths[0]
    for row, length in zip(rows[1:], lengths[1:], strict=True):
        longest = max(longest, length)
        if len(group) >= rows_that_fit(network, longest):
            yield group
            group, longest = [], length
        group.append(row)
    yield group


_resized: Program[State] = Program(
    lambda network, state, *, capacity: jax.tree.map(jnp.copy, network.with_room(state, capacity))
)
