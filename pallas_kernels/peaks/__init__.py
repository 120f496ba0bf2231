"""The best token and the entropy of each row of logits, which is all that ALoDLM's greedy passes use."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Backend, is_mosaic
from pallas_kernels.home import Home
from pallas_kernels.matrices import Dense
from pallas_kernels.maximum import row_max
from pallas_kernels.product import matmul
from pallas_kernels.rules import standing_in


class Peaks(NamedTuple):
    best: Int[Array, "*rows"]
    """With the bias. It is the first of any that tie."""
    entropy: Float[Array, "*rows"]
    """Without the bias, in nats. It cannot round to below zero."""


def peaks(logits: Float[Array, "*rows vocab"], bias: Float[Array, " vocab"]) -> Peaks:
    scores, ids = logits + bias, jnp.arange(len(bias), dtype=jnp.int32)
    best = jnp.where(scores == row_max(scores), ids, len(ids) - 1).min(-1)  # On a CPU, argmax is slower.
    gaps = row_max(logits) - logits
    odds = jnp.exp(-gaps)
    total = odds.sum(-1)
    return Peaks(best, jnp.log(total) + (odds * gaps).sum(-1) / total)


@partial(jax.jit, static_argnames="backend")
def head_peaks(
    x: Float[Array, "*rows d"], head: Dense, bias: Float[Array, " vocab"], *, backend: Backend = "xla"
) -> Peaks:
    """`peaks(x @ head.T, bias)`. The GPU kernel stores no logits."""

    def plain(x: Array, head: Dense, bias: Array) -> Peaks:
        return peaks(matmul(x, head), bias)

    if is_mosaic(backend):
        from pallas_kernels.peaks.mosaic_gpu import peaks_mosaic, suits

        def fast(x: Array, head: Dense, bias: Array) -> Peaks:
            found = peaks_mosaic(x.reshape(-1, x.shape[-1]), Home(head, 0), bias, backend)
            return Peaks(*(z.reshape(x.shape[:-1]) for z in found))

        if suits(x.size // x.shape[-1], head):
            return standing_in(fast, plain)(x, head, bias)
    return plain(x, head, bias)
