"""The loss of a head's predictions, a piece of the vocabulary at a time, so that no logits are kept."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import row_max
from zoo.weights import Dense, Quantised, linear
from zoo.weights.sharding import MODEL

_PIECE, _NO_LOGIT = 2048, -1e30


def cross_entropy(
    head: Dense,
    hidden: Float[Array, "*rows d"],
    targets: Int[Array, "*rows"],
    mesh: jax.sharding.Mesh | None = None,
) -> Float[Array, "*rows"]:
    """In nats. It has no forward-mode derivative."""
    parts = mesh.shape.get(MODEL, 1) if mesh else 1
    rows = hidden.reshape(-1, hidden.shape[-1])
    losses: Array = _losses(1 if head.shape[0] % parts else parts, head, rows, targets.reshape(-1, 1))
    return losses.reshape(targets.shape)


class _Pieces:
    """Of a head. Each has rows from every part, so a mesh moves none. The last may overlap the one before."""

    def __init__(self, parts: int, head: Dense) -> None:
        self.head, self.length = (
            jax.tree.map(lambda x: x.reshape(parts, -1, x.shape[1]), head),
            head.shape[0] // parts,
        )
        self.size = min(_PIECE, self.length)
        self.count = -(-self.length // self.size)

    def start(self, i: Array) -> Array:
        return jnp.minimum(i * self.size, self.length - self.size)

    def at(self, i: Array) -> tuple[Dense, Int[Array, " n"], Bool[Array, " n"]]:
        """A piece, its tokens, and which of them no earlier piece had."""
        piece = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, self.start(i), self.size, 1).reshape(-1, x.shape[2]),
            self.head,
        )
        part, place = jnp.divmod(jnp.arange(piece.shape[0]), self.size)
        return piece, part * self.length + self.start(i) + place, self.start(i) + place >= i * self.size


def _sweep(
    parts: int, head: Dense, hidden: Array, targets: Array, *, slopes: bool
) -> tuple[Array, Array, Any]:
    """The losses, the log of each softmax's total, and any slopes by `hidden`.

    A slope is a running softmax over the head's rows. The target is kept apart from the other tokens,
    since it would swamp them in 16 bits.
    """
    pieces = _Pieces(parts, head)

    def include(i: Array, running: tuple[Array, Array, Array, Any]) -> Any:
        (own, best, others, mean), (piece, tokens, new) = running, pieces.at(i)
        logits = linear(piece, hidden)
        own += jnp.where(new & (tokens == targets), logits, 0).sum(-1, keepdims=True)
        logits = jnp.where(new & (tokens != targets), logits, -jnp.inf)
        top = jnp.maximum(best, row_max(logits))
        odds, kept = jnp.exp(logits - top), jnp.exp(best - top)
        mean = mean * kept + linear(Dense(piece.array().T), odds) if slopes else None
        return own, top, others * kept + odds.sum(-1, keepdims=True), mean

    zeros = jnp.zeros(targets.shape, jnp.float32)
    start = zeros, zeros + _NO_LOGIT, zeros, jnp.zeros_like(hidden) if slopes else None
    own, best, others, mean = lax.fori_loop(0, pieces.count, include, start)
    total = jnp.logaddexp(own, best + jnp.log(others))
    wanted = head.part(targets[:, 0]).array()
    return (total - own)[:, 0], total, (mean - others * wanted) * jnp.exp(best - total) if slopes else None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _losses(parts: int, head: Dense, hidden: Array, targets: Array) -> Array:
    return _sweep(parts, head, hidden, targets, slopes=False)[0]


def _forward(parts: int, head: Dense, hidden: Array, targets: Array) -> Any:
    losses, total, slopes = _sweep(parts, head, hidden, targets, slopes=True)
    return losses, (head, hidden, targets, total, slopes)


def _backward(parts: int, kept: Any, weights: Array) -> Any:
    """Only a head that is trained needs its logits again. XLA drops that work for any other."""
    head, hidden, targets, total, slopes = kept
    pieces, weights = _Pieces(parts, head), weights[:, None]

    def fill(i: Array, d_head: Array) -> Array:
        piece, tokens, _ = pieces.at(i)
        logits, pulled = jax.vjp(lambda piece: linear(piece, hidden), piece)
        (d_piece,) = pulled(weights * (jnp.exp(logits - total) - (tokens == targets)))
        return lax.dynamic_update_slice_in_dim(
            d_head, d_piece.values.reshape(parts, pieces.size, -1), pieces.start(i), 1
        )

    if isinstance(head, Quantised):
        return None, weights * slopes, None
    d_head = lax.fori_loop(0, pieces.count, fill, jnp.zeros_like(pieces.head.values))
    return Dense(d_head.reshape(head.shape)), weights * slopes, None


_losses.defvjp(_forward, _backward)
