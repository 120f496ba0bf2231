"""Which positions of a padded, packed batch are real, and which real token precedes each."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int


class Timeline(NamedTuple):
    """Worked out once per call and shared by all layers. `None` means no padding, or no packing."""

    start: Int[Array, " b"]
    """The tokens that each row had read before."""
    mask: Bool[Array, "b t"] | None
    previous: Int[Array, "b t+1"] | None
    """The last real position before each, and before the end; -1 where this call has none."""
    resets: Bool[Array, "b t"] | None
    """Real tokens whose segment differs from the previous real token's."""

    @classmethod
    def of(
        cls,
        start: Int[Array, " b"],
        mask: Bool[Array, "b t"] | None,
        segment_ids: Int[Array, "b t"] | None = None,
    ) -> Self:
        if mask is None:
            changes = None if segment_ids is None else jnp.diff(segment_ids, prepend=segment_ids[:, :1]) != 0
            return cls(start, None, None, changes)
        positions = jnp.where(mask, jnp.arange(mask.shape[1]), -1)
        previous = lax.cummax(jnp.pad(positions, ((0, 0), (1, 0)), constant_values=-1), axis=1)
        if segment_ids is None:
            return cls(start, mask, previous, None)
        before = previous[:, :-1]
        changed = segment_ids != jnp.take_along_axis(segment_ids, before, axis=1)
        return cls(start, mask, previous, mask & (before >= 0) & changed)

    def shift(
        self, x: Float[Array, "b t d"], carried: Float[Array, "b d"]
    ) -> tuple[Float[Array, "b t d"], Float[Array, "b d"]]:
        """Each token's predecessor in `x`, starting from `carried`, and what to carry next."""
        if self.mask is not None and x.shape[1] == 1:  # Decoding: a select is cheaper than a gather.
            return carried[:, None], jnp.where(self.mask, x[:, 0], carried)
        joined = jnp.concatenate([carried[:, None], x], axis=1)
        if self.previous is not None:
            joined = jnp.take_along_axis(joined, self.previous[..., None] + 1, axis=1, mode="clip")
        before = joined[:, :-1]
        return before if self.resets is None else jnp.where(self.resets[..., None], 0, before), joined[:, -1]

    def window(
        self, x: Float[Array, "b t d"], recent: Float[Array, "b n d"]
    ) -> tuple[list[Float[Array, "b t d"]], Float[Array, "b n d"]]:
        """Each token's n predecessors and itself, oldest first, and the n tokens to carry next."""
        window = [x]
        for i in reversed(range(recent.shape[1])):
            before, last = self.shift(window[0], recent[:, i])
            window, recent = [before, *window], recent.at[:, i].set(last)
        return window, recent
