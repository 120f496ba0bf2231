"""The loss of a head's predictions, a few positions at a time, so that the logits are never all held."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import row_max
from pallas_kernels.matrices import Dense
from zoo.weights import linear

_FEWEST, _MOST, _BLOCKS = 128, 1024, 8  # The tokens of a block, and how many blocks there would best be.


@jax.custom_vjp
def cross_entropy(
    head: Dense, hidden: Float[Array, "b t d"], targets: Int[Array, "b t"], weights: Float[Array, "b t"]
) -> tuple[Float[Array, ""], Float[Array, "b t"]]:
    """The weighted sum of the losses, and each of them. Only the sum has a gradient, and `weights` gets none.

    The gradient is worked out while a block's logits are at hand, so they are computed once.
    """
    total, each, _ = _in_blocks(head, hidden, targets, weights, ())
    return total, each


def _block(head: Dense, hidden: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    logits = linear(head, hidden)
    gaps = logits - row_max(logits)
    chosen = jnp.where(jnp.arange(gaps.shape[-1]) == targets[..., None], gaps, 0).sum(-1)
    each = jnp.log(jnp.exp(gaps).sum(-1)) - chosen
    return (each * weights).sum(), each


def _in_blocks(head: Dense, hidden: Array, targets: Array, weights: Array, wanted: tuple[int, ...]) -> Any:
    """Also gives the gradients with respect to the `wanted` of `head` and `hidden`, and None for the rest."""
    batch, length = targets.shape
    size = min(max(min(max(targets.size // _BLOCKS, _FEWEST), _MOST) // batch, 1), length)

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    def joined(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(batch, -1, *x.shape[3:])[:, :length]

    def add(d_head: Any, block: tuple[Array, Array, Array]) -> Any:
        if not wanted:
            return None, (*_block(head, *block), None)
        (total, each), found = jax.value_and_grad(_block, wanted, has_aux=True)(head, *block)
        slopes = dict(zip(wanted, found, strict=True))
        return jax.tree.map(jnp.add, d_head, slopes.get(0)), (total, each, slopes.get(1))

    nothing = jax.tree.map(partial(jnp.zeros_like, dtype=jnp.float32), head) if 0 in wanted else None
    d_head, (totals, each, d_hidden) = lax.scan(add, nothing, jax.tree.map(cut, (hidden, targets, weights)))
    d_head = d_head and jax.tree.map(lambda x, like: x.astype(like.dtype), d_head, head)
    return totals.sum(), joined(each), (d_head, jax.tree.map(joined, d_hidden))


def _forward(*arguments: Any) -> Any:
    wanted = tuple(i for i in (0, 1) if any(x.perturbed for x in jax.tree.leaves(arguments[i])))
    head, hidden, targets, weights = jax.tree.map(lambda x: x.value, arguments)
    total, each, slopes = _in_blocks(head, hidden, targets, weights, wanted)
    return (total, each), slopes


def _backward(slopes: Any, cotangents: Any) -> Any:
    if isinstance(cotangents[0], jax.custom_derivatives.SymbolicZero):
        return None, None, None, None
    return *jax.tree.map(lambda x: (cotangents[0] * x).astype(x.dtype), slopes), None, None


cross_entropy.defvjp(_forward, _backward, symbolic_zeros=True)
