"""Hyper-connections (mHC): remixing a token's residual streams, and adding to them."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend, is_mosaic
from pallas_kernels.rules import standing_in


@partial(jax.jit, static_argnames=("rounds", "eps", "backend"))
def remix(
    x: Float[Array, "*rows s d"],
    scores: Float[Array, "*rows s*s"],
    writes: Float[Array, "*rows s"],
    y: Float[Array, "*rows d"],
    *,
    rounds: int,
    eps: float,
    backend: Backend = "xla",
) -> Float[Array, "*rows s d"]:
    """Mix the streams `x`, and add each one's share of `y`.

    The `scores` run over sources and then targets. Their softmax becomes the mixing matrix in so many
    `rounds` of Sinkhorn's normalisation. The GPU kernel needs a width that is a multiple of 512.
    """
    plain = partial(_plain, rounds=rounds, eps=eps)
    if is_mosaic(backend) and x.shape[-1] % 512 == 0:
        from pallas_kernels.streams.mosaic_gpu import remix_mosaic

        return standing_in(partial(remix_mosaic, rounds=rounds, eps=eps, backend=backend), plain)(
            x, scores, writes, y
        )
    return plain(x, scores, writes, y)


def _plain(x: Array, scores: Array, writes: Array, y: Array, *, rounds: int, eps: float) -> Array:
    def balanced(c: Array, axis: int) -> Array:
        return c / (c.sum(axis, keepdims=True) + eps)

    # With the tokens last, the rounds run on whole vectors.
    n = x.shape[-2]
    c = balanced(jax.nn.softmax(scores.reshape(-1, n * n).T.reshape(n, n, -1), 1) + eps, 0)
    c = lax.fori_loop(1, rounds, lambda _, c: balanced(balanced(c, 1), 0), c)
    carries = c.reshape(n * n, -1).T.reshape(*x.shape[:-1], n)
    return (
        jnp.asarray(sum(carries[..., i, :, None] * x[..., i, None, :] for i in range(n)))
        + writes[..., None] * y[..., None, :]
    )
