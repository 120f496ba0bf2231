"""Running layers whose parameters and states are stacked along their first axis."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import Home
from zoo.layers.kernels import Forms
from zoo.weights.offloaded import is_offloaded, layer_of, offloaded_in

Carry = TypeVar("Carry")
Memory = TypeVar("Memory")
Loop = TypeVar("Loop")


def run_stack(
    layer: Callable[[Any, jax.Array, Carry, Memory], tuple[Carry, Memory]],
    params: Any,
    carry: Carry,
    memory: Memory,
    forms: Forms,
) -> tuple[Carry, Memory]:
    """Apply `layer(params[i], i, carry, memory[i])` in order; return the carry and the new memory.

    It is one `lax.scan`, so compile time does not grow with depth unless `forms` unrolls it.
    """

    def step(carry: Carry, inputs: tuple[Any, jax.Array, Memory]) -> tuple[Carry, Memory]:
        p, i, held = inputs
        return layer(forms.bind(p, params, i), i, carry, held)

    def in_place(loop: tuple[Carry, Memory], p: Any, i: jax.Array) -> tuple[Carry, Memory]:
        """The memory rides in the loop's carry, where XLA does not copy it."""
        home = Home(loop[1], i)
        carry, held = layer(p, i, loop[0], home.read())
        return carry, home.written(held).stack

    if offloaded_in(params):
        return _streamed(in_place, (carry, memory), params, forms)
    layers = jnp.arange(len(jax.tree.leaves(params)[0]), dtype=jnp.uint32)
    if forms.training:
        return lax.scan(forms.rematerialised(step), carry, (params, layers, memory))
    if forms.unroll_layers and _rows(carry) > 1:  # The product of one row never copies its matrix.
        return lax.scan(step, carry, (params, layers, memory), unroll=True)
    out: tuple[Carry, Memory] = lax.scan(
        lambda loop, x: (in_place(loop, forms.bind(x[0], params, x[1]), x[1]), None),
        (carry, memory),
        (params, layers),
    )[0]
    return out


def _streamed(layer: Callable[[Loop, Any, Any], Loop], loop: Loop, params: Any, forms: Forms) -> Loop:
    """The layers on the device, and then the host's, each of which arrives while the one before it runs."""
    weights = offloaded_in(params)
    kept, last = weights[0].kept, weights[0].shape[0] - 1
    near = jax.tree.map(lambda x: x.values if is_offloaded(x) else x, params, is_leaf=is_offloaded)

    def fetch(i: Any) -> Any:
        return [weight.fetch(i) for weight in weights]

    def run(i: Any, loop: Loop, fetched: Any) -> Loop:
        return layer(loop, forms.bind(layer_of(params, i, fetched), params, i), i)

    if kept:
        loop = lax.fori_loop(0, kept, lambda i, loop: layer(loop, forms.layer(near, i), i), loop)
    both = lax.fori_loop(kept, last, lambda i, both: (run(i, *both), fetch(i + 1)), (loop, fetch(kept)))
    return run(jnp.int32(last), *both)


def _rows(carry: Any) -> int:
    """A carry begins with the activations."""
    return math.prod(jax.tree.leaves(carry)[0].shape[:-1])
