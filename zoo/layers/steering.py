"""Editing and recording the residual streams. What is not asked for leaves no trace in a program."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, UInt32

from pallas_kernels import ablated
from zoo.pytree import by_path, pytree


@pytree
class Ablation:
    """`x - scale * sum((x . v) v)`, over directions `v` that are orthonormal or zero."""

    directions: Float[Array, "*layers k d"]
    scale: Float[Array, ""]

    def apply(self, x: Float[Array, "*rows d"]) -> Float[Array, "*rows d"]:
        return ablated(x, (self.directions, self.scale))


@pytree
class Steering:
    outputs: Ablation | None = None
    """Applies to the embedding, and to the output of every mixer and feed-forward layer."""
    layers: Ablation | None = None
    """Each layer's own applies to the streams after that layer."""
    added: Float[Array, "layers d"] | None = None
    """Added to the streams after each layer, and after any ablation."""

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def after(self, layer: ArrayLike) -> Ablation | None:
        return self.layers and Ablation(self.layers.directions[layer], self.layers.scale)

    def stamp(self) -> UInt32[Array, ""]:
        """A hash of every bit, which is 0 without steering. Saved states hold it, so it must never change."""
        stamp = jnp.uint32(0)
        for path, x in by_path(self).items():
            bits = lax.bitcast_convert_type(lax.stop_gradient(x).astype(jnp.float32), jnp.uint32).ravel()
            places = jnp.arange(bits.size, dtype=jnp.uint32) ^ _mixed(jnp.uint32(sum(path.encode())))
            stamp ^= _mixed(bits ^ _mixed(places)).sum(dtype=jnp.uint32)
        return stamp


@pytree
class Record:
    values: Float[Array, "chosen b t s d"]
    layers: Int[Array, " chosen"]
    position: Int[Array, " b"] | None
    """Of the one token to keep from each row, if not all are wanted."""

    def after(self, layer: ArrayLike, streams: Float[Array, "b t s d"]) -> "Record":
        if self.position is not None:
            streams = jnp.take_along_axis(streams, self.position[:, None, None, None], 1)
        wanted = self.layers == layer
        slot = jnp.where(wanted.any(), wanted.argmax(), len(wanted))
        return Record(self.values.at[slot].set(streams, mode="drop"), self.layers, self.position)


@pytree
class Hooks:
    """A family calls these where vectors enter its streams, and after each layer."""

    steering: Steering = dataclasses.field(default_factory=Steering)
    record: Record | None = None

    def entering(self, y: Float[Array, "*rows d"]) -> Float[Array, "*rows d"]:
        return self.steering.outputs.apply(y) if self.steering.outputs else y

    def after(
        self, layer: ArrayLike, x: Float[Array, "b t *s d"], *, is_ablated: bool = False
    ) -> tuple[Float[Array, "b t *s d"], "Hooks"]:
        if not is_ablated and (ablation := self.steering.after(layer)):
            x = ablation.apply(x)
        if self.steering.added is not None:
            x += self.steering.added[layer]
        record = self.record and self.record.after(layer, x.reshape(*x.shape[:2], -1, x.shape[-1]))
        return x, Hooks(self.steering, record)


def _mixed(x: jax.Array) -> jax.Array:
    """Each bit of the result depends on every bit of `x`."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)
