"""Hyper-connections (mHC): remixing a token's residual streams, and adding to them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend, is_mosaic
from pallas_kernels.rules import standing_in

Directions = tuple[Float[Array, "k d"], Float[Array, ""]]
"""Orthonormal or zero; and how much of a vector's components along them to remove."""


def ablated(x: Float[Array, "*rows d"], removed: Directions | None) -> Float[Array, "*rows d"]:
    if removed is None:
        return x
    amounts = jnp.matmul(x, removed[0].T, precision="highest")
    return x - jnp.matmul(removed[1] * amounts, removed[0], precision="highest")


@partial(jax.jit, static_argnames=("rounds", "eps", "backend"))
def remix(
    x: Float[Array, "*rows s d"],
    scores: Float[Array, "*rows s*s"],
    writes: Float[Array, "*rows s"],
    y: Float[Array, "*rows d"],
    from_y: Directions | None = None,
    from_all: Directions | None = None,
    *,
    rounds: int,
    eps: float,
    backend: Backend = "xla",
) -> Float[Array, "*rows s d"]:
    """Mix the streams `x`, and add each one's share of `y`. Either that or the result may be ablated.

    The `scores` run over sources and then targets. Their softmax becomes the mixing matrix in so many
    `rounds` of Sinkhorn's normalisation. The GPU kernel needs a width that is a multiple of 512.
    """
    plain: Callable[..., Array] = partial(_plain, rounds=rounds, eps=eps)
    if is_mosaic(backend) and x.shape[-1] % 512 == 0 and not (from_y and from_all):
        from pallas_kernels.streams.mosaic_gpu import remix_mosaic

        plain = standing_in(partial(remix_mosaic, rounds=rounds, eps=eps, backend=backend), plain)
    return plain(x, scores, writes, y, from_y, from_all)


def _plain(
    x: Array, scores: Array, writes: Array, y: Array, from_y: Any, from_all: Any, *, rounds: int, eps: float
) -> Array:
    def balanced(c: Array, axis: int) -> Array:
        return c / (c.sum(axis, keepdims=True) + eps)

    # With the tokens last, the rounds run on whole vectors.
    n = x.shape[-2]
    c = balanced(jax.nn.softmax(scores.reshape(-1, n * n).T.reshape(n, n, -1), 1) + eps, 0)
    c = lax.fori_loop(1, rounds, lambda _, c: balanced(balanced(c, 1), 0), c)
    carries = c.reshape(n * n, -1).T.reshape(*x.shape[:-1], n)
    carried = sum(carries[..., i, :, None] * x[..., i, None, :] for i in range(n))
    return ablated(carried + writes[..., None] * ablated(y, from_y)[..., None, :], from_all)
