"""How the tensor cores read each kind of matrix: a tile of outputs by some inputs at each step."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.home import Home
from pallas_kernels.matrices import BlockScaled, ByInput, Dense, Packed
from pallas_kernels.mosaic import ROWS, TensorCores
from pallas_kernels.product.mosaic_codes import members, widened

OUTPUTS = 64


@dataclass(frozen=True)
class Tiling:
    """Of a `Dense` matrix. In a kernel, a matrix's leaves are references, and its values have two axes."""

    depth: int
    """The inputs of one step."""

    @property
    def shape(self) -> tuple[int, int]:
        return OUTPUTS, self.depth

    def corner(self, matrix: Any, part: Array, step: Any) -> tuple[Any, Any]:
        """Where a tile lies in the values, counted in tiles."""
        return part, step

    def arranged(self, x: Float[Array, "k rows n"], home: Home) -> Float[Array, "k rows n"]:
        """The inputs, in the order of the steps."""
        return x

    def scales(self, cores: TensorCores, matrix: Any, part: Array, step: Any) -> list[Array]:
        return []

    def add(self, cores: TensorCores, total: Array, tile: Any, scales: list[Array], x: Any) -> Array:
        return cores.add_product(total, cores.left(tile), x, transposed=True)


class _ByInput(Tiling):
    @property
    def shape(self) -> tuple[int, int]:
        return self.depth, OUTPUTS

    def corner(self, matrix: Any, part: Array, step: Any) -> tuple[Any, Any]:
        return step, part

    def add(self, cores: TensorCores, total: Array, tile: Any, scales: list[Array], x: Any) -> Array:
        return cores.add_product(total, cores.left(tile, transposed=True), x, transposed=True)


class _BlockScaled(Tiling):
    """The codes are exact in 16 bits, so the scales multiply the sums."""

    def scales(self, cores: TensorCores, matrix: Any, part: Array, step: Any) -> list[Array]:
        height, width = matrix.block
        groups = (lax.div(step * self.depth + at, width) for at in range(0, self.depth, width))
        if height > 1:
            return [matrix.scales[lax.div(part * OUTPUTS, height), group] for group in groups]
        return [cores.load(matrix.scales.at[pl.ds(part * OUTPUTS, OUTPUTS), g], ROWS) for g in groups]

    def add(self, cores: TensorCores, total: Array, tile: Any, scales: list[Array], x: Any) -> Array:
        codes, width = cores.factor(widened(cores.left(tile, aligned=False))), self.depth // len(scales)
        for i, (right, scale) in enumerate(zip(cores.rights(x, len(scales)), scales, strict=True)):
            sums = cores.mma(cores.full(total.shape, 0), codes[:, i * width : (i + 1) * width], right)
            total += sums * (cores.spread(scale, ROWS, total.shape) if scale.ndim else scale)
        return total


class _Packed(Tiling):
    """A step takes one word from each of some groups. It has a product over those groups for each member."""

    @property
    def shape(self) -> tuple[int, int]:
        return OUTPUTS, self.depth // 8

    def corner(self, matrix: Any, part: Array, step: Any) -> tuple[Any, Any]:
        words, groups = matrix.values.shape[1] // matrix.scales.shape[1], matrix.scales.shape[1]
        return part, lax.rem(step, words) * (groups // self.shape[1]) + lax.div(step, words)

    def arranged(self, x: Array, home: Home) -> Array:
        x = x * home.stack.columns[home.layer, None]
        by_group: Array = x.reshape(*x.shape[:2], -1, self.shape[1], 8 * home.stack.values.shape[-2])
        return by_group.mT.reshape(x.shape)

    def scales(self, cores: TensorCores, matrix: Any, part: Array, step: Any) -> list[Array]:
        words, width = matrix.values.shape[1] // matrix.scales.shape[1], self.shape[1]
        mine = pl.ds(part * OUTPUTS, OUTPUTS), pl.ds(lax.div(step, words) * width, width)
        return [cores.left(matrix.scales.at[mine], aligned=False)]

    def add(self, cores: TensorCores, total: Array, tile: Any, scales: list[Array], x: Any) -> Array:
        scale = scales[0].astype(jnp.float32)
        for codes, right in zip(members(cores.left(tile, aligned=False)), cores.rights(x, 8), strict=True):
            total = cores.mma(total, cores.factor(codes * scale), right)
        return total


def most_rows(matrix: Dense) -> int:
    """Their sums must fit the registers, and scaling those takes a second set."""
    return 64 if isinstance(matrix, BlockScaled) else 128


def tiling_of(matrix: Dense, rows: int) -> Tiling | None:
    """None, if the matrix does not suit the tensor cores. Many rows leave shared memory for less depth."""
    (outputs, inputs), few = matrix.shape[-2:], rows <= 32
    if matrix.dtype != jnp.bfloat16 or outputs % OUTPUTS or inputs % 64 or not 0 < rows <= most_rows(matrix):
        return None
    if isinstance(matrix, Packed):
        groups = matrix.scales.shape[-1]
        return None if groups % 16 else _Packed(256 if few and groups % 32 == 0 else 128)
    depth = 128 if few and inputs % 128 == 0 else 64
    if isinstance(matrix, BlockScaled):
        height, width = matrix.block
        whole = (height == 1 or height % OUTPUTS == 0) and (width % depth == 0 or width in (16, 32, 64))
        return _BlockScaled(depth) if whole else None
    return (_ByInput if isinstance(matrix, ByInput) else Tiling)(depth)
