"""Rounding one matrix to int8 or int4, a band of rows at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.matrices import BlockScaled, Packed

_BAND = 2**22
_REACHES = (7.0, 7.5, 8.0, 8.4, 8.9)  # The codes that a group's largest weight is tried at.


def to_int8(matrix: np.ndarray, group: int) -> BlockScaled:
    values, scales = _by_bands(partial(_int8, group=group), matrix)
    return BlockScaled(values, scales, (1, group))


def to_int4(matrix: np.ndarray, group: int) -> Packed:
    """The columns are brought to one size first, so that a few large ones do not coarsen their groups."""
    squares = sum(np.asarray(_squares(band)) for band in _bands(matrix))
    columns: Any = np.sqrt(np.maximum(squares / max(np.mean(squares), 1e-30), 1e-8))
    values, scales = _by_bands(partial(_int4, columns=columns, group=group), matrix)
    return Packed(values, scales, columns)


def _bands(matrix: np.ndarray) -> Iterator[np.ndarray]:
    height = max(_BAND // matrix.shape[1], 1)
    return (matrix[at : at + height] for at in range(0, len(matrix), height))


def _by_bands(function: Callable[[Any], Any], matrix: np.ndarray) -> Any:
    return [
        np.concatenate(x)
        for x in zip(*(jax.device_get(function(band)) for band in _bands(matrix)), strict=True)
    ]


@jax.jit
def _squares(band: Array) -> Array:
    return (band.astype(jnp.float32) ** 2).sum(0)


@partial(jax.jit, static_argnames="group")
def _int8(band: Array, *, group: int) -> tuple[Array, Array]:
    groups = band.astype(jnp.float32).reshape(len(band), -1, group)
    scales = jnp.abs(groups).max(-1) / 127
    return jnp.round(groups * _inverse(scales)[..., None]).astype(jnp.int8).reshape(band.shape), scales


@partial(jax.jit, static_argnames="group")
def _int4(band: Array, *, columns: Array, group: int) -> tuple[Array, Array]:
    """Each group takes the scale that fits it best, by least squares, of a few."""
    x: Float[Array, "rows members groups"] = jax.lax.optimization_barrier(
        (band / columns).reshape(len(band), -1, group).mT
    )

    def codes(scales: Array) -> Array:
        return jnp.clip(jnp.round(x * _inverse(scales)[:, None]), -8, 7)

    def fit(reach: Array) -> tuple[Array, Array]:
        q = codes(-largest / reach)
        along = (q * x).sum(1)
        scales = along * _inverse((q * q).sum(1))
        return scales, scales * along

    low, high = x.min(1), x.max(1)
    largest = jnp.where(high > -low, high, low)  # It gets the negative codes, which reach further.
    tried, explained = jax.lax.map(fit, jnp.array(_REACHES, jnp.float32))
    scales = jnp.take_along_axis(tried, explained.argmax(0)[None], 0)[0].astype(jnp.bfloat16)
    nibbles = (codes(scales.astype(jnp.float32)) + 8).astype(jnp.int32).reshape(len(x), -1, 8, x.shape[2])
    return (nibbles << jnp.arange(0, 32, 4, dtype=jnp.int32)[:, None]).sum(2, dtype=jnp.int32), scales


def _inverse(x: Array) -> Array:
    return jnp.where(x == 0, 0, 1 / x)
