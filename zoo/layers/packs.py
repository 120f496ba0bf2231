"""Rows of examples, packed for training."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int


class Batch(NamedTuple):
    """Padding is an example without labels."""

    tokens: Int[Array, "b t"]
    labelled: Bool[Array, "b t"]
    """The tokens that the model is to predict."""
    segment_ids: Int[Array, "b t"]
    """It changes where an example begins."""

    @property
    def starts(self) -> Int[Array, "b t"]:
        """Where each token's example begins."""
        begins = self.segment_ids != jnp.roll(self.segment_ids, 1, 1)
        return lax.cummax(jnp.where(begins, jnp.arange(self.tokens.shape[1]), 0), 1)

    def next_tokens(self) -> tuple[Int[Array, "b t"], Bool[Array, "b t"]]:
        """What follows each token, and whether that is labelled and in the same example."""
        counts = self.labelled & (self.starts < jnp.arange(self.tokens.shape[1]))
        return jnp.roll(self.tokens, -1, 1), jnp.roll(counts, -1, 1)
