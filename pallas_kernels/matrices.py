"""The ways to hold a matrix, or a stack of them, as pytrees."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32, Num

_STATIC = {"static": True}
Split = Literal["outputs", "inputs", "whole"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Dense:
    """A matrix in the model's dtype, `[..., out, in]`."""

    values: Num[Array, "*stack _ _"]
    split: Split | None = field(default=None, kw_only=True, repr=False, metadata=_STATIC)
    """The axis that a mesh divides. It is set only inside a traced call, for kernels."""

    def plain(self) -> "Dense":
        """The same matrix, as it is saved."""
        return self

    @property
    def dtype(self) -> np.dtype:
        """Of its arithmetic."""
        return self.values.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `array`."""
        return self.values.shape

    def array(self) -> Float[Array, "*stack _ _"]:
        """`[..., out, in]`, in `dtype`."""
        return self.plain().values

    def part(self, i: Any) -> "Dense":
        """One matrix of a stack."""
        found: Dense = jax.tree.map(lambda x: x[i], self.plain())
        return found


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ByInput(Dense):
    """A matrix held `[..., in, out]`, so that a kernel can skip the inputs that are zero."""

    def plain(self) -> Dense:
        return Dense(self.values.mT)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-2], *self.values.shape[:-3:-1]


@dataclass(frozen=True, eq=False)
class Quantised(Dense):
    """Small numbers, which stay packed, and the scales that multiply them."""

    scales: Float[Array, "*stack _ _"]
    arithmetic: str = field(default="bfloat16", kw_only=True, metadata=_STATIC)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.arithmetic)

    def rows(self, start: Any, count: int) -> Self:
        """Some outputs of one matrix, each of which has scales of its own."""
        values, scales = (lax.dynamic_slice_in_dim(x, start, count) for x in (self.values, self.scales))
        return replace(self, values=values, scales=scales)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BlockScaled(Quantised):
    """FP8 or int8 values, with a scale for each block. The last blocks may be partial."""

    block: tuple[int, int] = field(metadata=_STATIC)

    def array(self) -> Float[Array, "*stack _ _"]:
        scales = self.scales.repeat(self.block[0], -2).repeat(self.block[1], -1)
        outputs, inputs = self.values.shape[-2:]
        return (self.values.astype(jnp.float32) * scales[..., :outputs, :inputs]).astype(self.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Packed(Quantised):
    """4-bit values, with a scale for each group of neighbours in a row, and one for each column.

    Member `8 * word + j` of a group is bits `4 * j` to `4 * j + 3` of that word, minus 8. The groups
    are the last axis, so that a vector instruction unpacks many at once.
    """

    values: Int32[Array, "*stack out words groups"]
    columns: Float[Array, "*stack in"]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scales.shape[:-1], self.columns.shape[-1]

    def members(self, dtype: Any = jnp.float32) -> Float[Array, "*stack out members groups"]:
        """Without the columns' scales. A CPU unpacks five times as fast by joining as by broadcasting."""
        codes = (
            self.values[..., i // 8, None, :] >> 4 * (i % 8) & 15 for i in range(8 * self.values.shape[-2])
        )
        scales = self.scales[..., None, :].astype(jnp.float32)
        return jnp.concatenate([((x - 8) * scales).astype(dtype) for x in codes], -2)

    def array(self) -> Float[Array, "*stack _ _"]:
        return (self.members().mT.reshape(self.shape) * self.columns[..., None, :]).astype(self.dtype)


def as_matrix(matrix: Dense | Array) -> Dense:
    return matrix if isinstance(matrix, Dense) else Dense(matrix)
