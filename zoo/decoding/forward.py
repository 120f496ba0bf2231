"""One pure pass over a batch of tokens, with the checks that its arguments allow."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from zoo.decoding.inputs import Decodable, token_ids
from zoo.errors import ZooError, explained
from zoo.models import Network, State
from zoo.models.state import as_words, row_layout
from zoo.placement.compiler import jit
from zoo.placement.spreading import beside


def forward(
    model: Decodable,
    tokens: Any,
    state: State | None,
    mask: Any,
    segment_ids: Any,
    compute: Callable[..., Any],
) -> tuple[Any, State]:
    """Check the arguments, and apply `compute`, a function like `Network.advance`."""
    tokens, mask = _array(tokens, "tokens"), _array(mask, "mask")
    segment_ids = _array(segment_ids, "segment_ids")
    if tokens is None or tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        found = "None" if tokens is None else f"{tokens.dtype}{list(tokens.shape)}"
        raise ZooError(f"tokens must be integers shaped [batch, time], with at least one; these are {found}.")
    for name, array in (("mask", mask), ("segment_ids", segment_ids)):
        if array is not None and array.shape != tokens.shape:
            raise ZooError(f"{name} has the shape {list(array.shape)}, and tokens {list(tokens.shape)}.")
    if not isinstance(state, State | None):
        raise ZooError(f"state must be a zoo.State, not {type(state).__name__}.")
    if not any(isinstance(x, jax.core.Tracer) for x in (tokens, mask)):
        real = np.ones(tokens.shape, bool) if mask is None else np.asarray(mask, bool)
        token_ids(np.asarray(tokens)[real], model.network.config.vocab_size, "tokens")
    if state is not None and len(state) != len(tokens):
        raise ZooError(
            f"The state has {len(state)} row(s) and tokens {len(tokens)}. Fork a row with state[[0, 0]]."
        )
    if state is not None and state.capacity is not None:
        _check_room(state.length, state.capacity, tokens.shape[1], mask)
    if model.network.kernels.mesh and not any(
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((model, state))
    ):
        state = beside(model.network, state)
    return _run(model.network, tokens, state, mask, segment_ids, as_words(model.fingerprint), compute=compute)


def logits(network: Network, *arguments: Any) -> tuple[Array, State]:
    hidden, state = network.advance(*arguments)
    return network.head(hidden), state


def _check_room(length: Array, capacity: int, width: int, mask: Any) -> None:
    if isinstance(length, jax.core.Tracer) or isinstance(mask, jax.core.Tracer):
        return
    needed = (np.asarray(length) + (width if mask is None else np.asarray(mask, bool).sum(1))).max()
    if needed > capacity:
        raise ZooError(
            f"These tokens would bring a row to {needed}, and the state's cache holds {capacity}. "
            "Start from model.init_state(batch, max_length), or make room with state.resized(max_length)."
        )


def _array(value: Any, name: str) -> Any:
    if value is None or isinstance(value, jax.Array):
        return value
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
    with explained(f"The rows of {name} must be equally long. Pad them and give a mask", ValueError):
        return jnp.asarray(value) if traced else np.asarray(value)


def _checked_pass(
    network: Network,
    tokens: Array,
    state: State | None,
    mask: Array | None,
    segment_ids: Array | None,
    fingerprint: Array,
    *,
    compute: Callable[..., Any],
) -> tuple[Any, State]:
    empty = network.init_state(fingerprint.repeat(len(tokens), 0), tokens.shape[1])
    state = empty if state is None else state
    if row_layout(state) != row_layout(empty):
        raise ZooError(
            f"The state's shapes are not those of this {network.config.name}: it is from another model."
        )
    ids = jnp.where(tokens.astype(jnp.int32) == tokens, tokens.astype(jnp.int32), -1)
    mask = None if mask is None else mask.astype(bool)
    found: tuple[Any, State] = compute(network, ids, state, mask, segment_ids)
    return found


_run = jit(_checked_pass, static_argnames="compute")
