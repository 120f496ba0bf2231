"""The int4 product for CPUs with AVX2, reading a matrix where it lies in its stack.

Each group of inputs is rounded to int8, whose error is small beside the weights'. A row's last step
overlaps the one before if the groups do not divide, and has zeros for the inputs that it repeats.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt8

from pallas_kernels.cpu import cpu_features
from pallas_kernels.cpu import intrinsics as op
from pallas_kernels.cpu.nibbles import GROUPS, STEP_BYTES, WORDS, adding_groups, storing_sums
from pallas_kernels.cpu.xla_call import argument, exported, extent, inlined, is_query, register, result, share
from pallas_kernels.home import Home
from pallas_kernels.matrices import Packed

_TILE_ROWS, _PART_OUTPUTS, _AHEAD_BYTES = 4, 128, 2048
_X, _VALUES, _SCALES, _LAYER = range(4)
_add_one, _store_one = adding_groups(1), storing_sums(1)
_add_tile, _store_tile = adding_groups(_TILE_ROWS), storing_sums(_TILE_ROWS)
_part = op.address_of("zoo_int4_part")


def suits(rows: int, matrix: Packed) -> bool:
    """Where XLA has bfloat16 instructions, many rows repay unpacking the matrix."""
    if rows > 64 and "avx512bf16" in cpu_features():
        return False
    return (
        matrix.values.shape[-2] == WORDS
        and matrix.values.shape[-1] >= GROUPS
        and matrix.scales.dtype == jnp.bfloat16
    )


def matmul_int4(x: Float[Array, "rows n"], matrix: Packed, home: Home) -> Float[Array, "rows m"]:
    """`x @ matrix.T`. Only its columns' scales are taken out of the stack."""
    values = home.stack.values.reshape(-1, *matrix.values.shape)
    y: Array = jax.ffi.ffi_call("zoo_int4", jax.ShapeDtypeStruct((len(x), matrix.shape[0]), jnp.float32))(
        _steps(x * matrix.columns), values, home.stack.scales, jnp.asarray(home.layer, jnp.int32)
    )
    return y


def _steps(x: Float[Array, "rows n"]) -> UInt8[Array, "rows steps bytes"]:
    groups = x.reshape(len(x), -1, 8 * WORDS)
    if spare := -groups.shape[1] % GROUPS:
        groups = jnp.insert(groups, np.full(spare, groups.shape[1] + spare - GROUPS), 0, 1)
    groups = lax.optimization_barrier(groups.astype(jnp.float32).reshape(len(x), -1, GROUPS, 8 * WORDS))
    scales = jnp.abs(groups).max(-1) / 127
    codes = jnp.round(groups * jnp.where(scales > 0, 1 / scales, 0)[..., None])
    # Byte i of a word has the members 2i and 2i + 1, and each 16-bit sum takes two bytes of every word.
    codes = codes.reshape(*scales.shape, WORDS, 2, 2, 2)
    starts = (-8 * codes.sum((3, 5, 6))).astype(jnp.int16)
    parts = codes.astype(jnp.int8).transpose(0, 1, 3, 6, 2, 4, 5), starts, scales
    return jnp.concatenate(
        [lax.bitcast_convert_type(z, jnp.uint8).reshape(*scales.shape[:2], -1) for z in parts], -1
    )


@inlined
def _outputs(frame: int, part: int, row: int, is_tile: bool) -> None:
    """One part's outputs, for a row or for a tile of them."""
    steps, outputs, groups = extent(frame, _X, 1), extent(frame, _VALUES, 1), extent(frame, _VALUES, 3)
    layer = max(0, min(op.read_int32(argument(frame, _LAYER)), extent(frame, _VALUES, 0) - 1))
    x, row_bytes = argument(frame, _X) + STEP_BYTES * steps * row, STEP_BYTES * steps
    values, scales = argument(frame, _VALUES), argument(frame, _SCALES)
    out = result(frame, 0) + 4 * outputs * row
    for m in range(_PART_OUTPUTS * part, min(_PART_OUTPUTS * (part + 1), outputs)):
        first, totals = groups * (outputs * layer + m), op.zeros()
        for step in range(steps):
            group, at = min(GROUPS * step, groups - GROUPS), x + STEP_BYTES * step
            words, factors = values + 4 * (WORDS * first + group), scales + 2 * (first + group)
            ahead = values + 4 * WORDS * (first + group) + _AHEAD_BYTES
            op.prefetch(ahead)
            op.prefetch(ahead + 64)
            if is_tile:
                totals = _add_tile(totals, words, 4 * groups, factors, at, row_bytes)
            else:
                totals = _add_one(totals, words, 4 * groups, factors, at, 0)
        if is_tile:
            _store_tile(out + 4 * m, 4 * outputs, totals)
        else:
            _store_one(out + 4 * m, 0, totals)


@exported("zoo_int4_part", 2)
def _multiply(frame: int, part: int) -> int:
    rows = extent(frame, _X, 0)
    for row in range(0, rows - rows % _TILE_ROWS, _TILE_ROWS):
        _outputs(frame, part, row, True)
    for row in range(rows - rows % _TILE_ROWS, rows):
        _outputs(frame, part, row, False)
    return 0


@exported("zoo_int4", 1)
def _handler(frame: int) -> int:
    if not is_query(frame):
        outputs = extent(frame, _VALUES, 1)
        size = extent(frame, _X, 0) * outputs * extent(frame, _VALUES, 3) * 8 * WORDS
        share(frame, _part(), -(-outputs // _PART_OUTPUTS), size)
    return 0


register("zoo_int4", _handler)
