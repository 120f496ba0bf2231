"""Turning a matrix's codes into float32 inside a GPU kernel.

A GPU converts integers at an eighth of the rate at which it adds. So an integer is put in the low bits
of a float whose last place is worth 1, and the rest of that float is subtracted.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home

_MANTISSA, _BIAS = 23, 127


def at_home(home: Home, backend: Mosaic) -> Any:
    """The matrix, with a `Home` for each leaf and two axes for a layer's values."""
    values = home.stack.values.reshape(*home.stack.values.shape[:2], -1)
    if values.dtype == jnp.float8_e4m3fn and backend != "overlapped":  # An A100 does not know FP8.
        values = lax.bitcast_convert_type(values, jnp.uint8)
    return jax.tree.map(lambda stack: Home(stack, home.layer), replace(home.stack, values=values))


def widened(codes: Array) -> Float[Array, "*shape"]:
    if codes.dtype == jnp.int8:
        return _float(codes.astype(jnp.int32) + (_BIAS + _MANTISSA << _MANTISSA | 1 << 22)) - 3 * 2.0**22
    if codes.dtype == jnp.uint8:  # FP8. In float16, the same exponent and mantissa are worth 256 times less.
        bits = codes.astype(jnp.uint16)
        half = lax.bitcast_convert_type((bits & 0x7F) << 7 | (bits & 0x80) << 8, jnp.float16)
        return half.astype(jnp.float32) * 256
    return codes.astype(jnp.float32)


def members(words: Int32[Array, "*shape"]) -> list[Float[Array, "*shape"]]:
    """The eight values in each word of a `Packed` matrix, without their scales."""
    return [
        _float(half & 15 << place | _BIAS + _MANTISSA - place << _MANTISSA) - (2.0 ** (_MANTISSA - place) + 8)
        for half in (words, words >> 16)
        for place in (0, 4, 8, 12)
    ]


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
