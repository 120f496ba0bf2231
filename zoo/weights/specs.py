"""A family describes its parameters as a pytree of `Spec`s: enough to check, size or invent them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import jax
import numpy as np

from pallas_kernels.matrices import BlockScaled, Dense
from zoo.weights.applying import map_named_matrices
from zoo.weights.dtypes import DTYPES, FP8

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Spec:
    """An array that does not exist yet. Random weights are uniform from `low` to `high`."""

    shape: tuple[int, ...]
    low: float
    high: float
    fixed: np.dtype | None = DTYPES[0]
    """Its dtype, unless it is a matrix in the model's."""
    sparse_input: bool = False
    """Whether most of the values that this matrix is applied to are exactly zero."""
    writes: bool = False
    """Whether this matrix's outputs enter the residual streams as they are."""
    sensitive: bool = False
    """Whether this matrix is never quantised: it is small, and much depends on it."""
    split: Literal["outputs", "inputs", None] = None
    """The axis of this matrix that tensor parallelism divides."""

    @property
    def is_matrix(self) -> bool:
        return self.fixed is None

    @property
    def packed(self) -> np.dtype | None:
        """Its dtype, if it holds a quantised matrix's values."""
        return None if self.fixed is None or self.fixed in DTYPES else self.fixed

    def dtype(self, of_matrices: np.dtype) -> np.dtype:
        return of_matrices if self.fixed is None else self.fixed


def vector(*shape: int, low: float = 0.0, high: float = 1.0) -> Any:
    """A float32 parameter. Typed `Any` because it stands where an array will."""
    return Spec(shape, low, high)


def matrix(
    *shape: int, gain: float = 1.0, split: Literal["outputs", "inputs", None] = "outputs", **traits: bool
) -> Dense:
    """A matrix `[..., out, in]` whose random values scale their input by about `gain`."""
    bound = gain * math.sqrt(3 / max(shape[-1], 1))
    values: Any = Spec(shape, -bound, bound, None, split=split, **traits)
    return Dense(values)


def thin_matrix(*shape: int, gain: float = 1.0) -> Dense:
    """A small matrix, which is neither quantised nor divided."""
    return matrix(*shape, gain=gain, split=None, sensitive=True)


def stacked(count: int, specs: Tree) -> Tree:
    """`count` copies of `specs` along a new first axis."""
    stack: Tree = jax.tree.map(lambda spec: replace(spec, shape=(count, *spec.shape)), specs)
    return stack


def scale_grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    """The blocks in one matrix. The last ones may be partial."""
    return -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def in_blocks(values: Spec, dtype: np.dtype, block: tuple[int, int]) -> BlockScaled:
    """The specs of a matrix of 8-bit values."""
    scales = vector(*values.shape[:-2], *scale_grid(values.shape, block), low=1, high=1)
    codes: Any = replace(values, fixed=dtype)
    return BlockScaled(codes, scales, block)


def block_scaled(specs: Tree, paths: Collection[str], block: tuple[int, int]) -> Tree:
    """`specs`, in FP8 where `paths` has a matrix's scales."""

    def packed(path: str, weight: Any) -> Any:
        return in_blocks(weight.values, FP8, block) if f"{path}.scales" in paths else weight

    return map_named_matrices(packed, specs)


def size_in_bytes(specs: Any, dtype: np.dtype) -> int:
    """The memory that `specs` take with matrices in `dtype`."""
    return sum(math.prod(spec.shape) * spec.dtype(dtype).itemsize for spec in jax.tree.leaves(specs))
