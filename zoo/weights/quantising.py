"""Which matrices `quantize=` rounds, and how finely."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.matrices import Dense, Packed, Quantised
from zoo.errors import ZooError
from zoo.weights.applying import map_named_matrices
from zoo.weights.dtypes import FP8
from zoo.weights.rounding import to_int4, to_int8
from zoo.weights.specs import Spec, in_blocks, vector
from zoo.weights.supply import Index, Supply, computing_in, parameters

Tree = TypeVar("Tree")

INT8, WORD = np.dtype(np.int8), np.dtype(np.int32)
KINDS, GROUP_SIZES = ("int8", "int4"), (16, 32, 64, 128)


@dataclass(frozen=True)
class Quantisation:
    kind: str
    group_size: int | None = None

    @property
    def group(self) -> int | None:
        """The weights that share a scale, or a whole row."""
        return self.group_size or (32 if self.kind == "int4" else None)

    @classmethod
    def of(cls, kind: Any, group_size: Any = None) -> Self | None:
        """From a caller's arguments."""
        if kind is not None and kind not in KINDS:
            raise ZooError(f"quantize must be 'int8', 'int4' or None, not {kind!r}.")
        if group_size is not None and (kind is None or group_size not in GROUP_SIZES):
            raise ZooError(f"group_size needs quantize, and is one of {GROUP_SIZES}. It is {group_size!r}.")
        return kind and cls(kind, group_size and int(group_size))

    def specs(self, specs: Tree) -> Tree:
        """The head, and a matrix whose rows do not divide into groups, get int8 with a scale a row."""

        def rounded(path: str, weight: Any) -> Any:
            if path == "embedding" or weight.values.sensitive:
                return weight
            inputs, group, values = weight.shape[-1], self.group, weight.values
            if group is None or inputs % group or path == "head":
                return Packing("int8").specs(values)
            return Packing(self.kind, (1, group)).specs(values)

        return map_named_matrices(rounded, specs)


class Packing(NamedTuple):
    """How a quantised matrix is held."""

    name: str
    block: tuple[int, int] | None = None
    """The weights that share a scale, or a whole row."""

    @classmethod
    def of(cls, tree: Any) -> Self | None:
        """That of the matrix in some specs or params that has the fewest bits, and then the most scales."""
        matrices = [x for x in parameters(tree).values() if isinstance(x, Quantised)]
        if not matrices:
            return None
        x: Any = max(matrices, key=lambda x: (isinstance(x, Packed), x.scales.shape[-1]))
        if isinstance(x, Packed):
            return cls("int4", (1, _group_of(x)))
        is_int8 = (x.values.fixed if isinstance(x.values, Spec) else x.values.dtype) == INT8
        return cls("int8" if is_int8 else "FP8", None if x.block == (1, x.shape[-1]) else x.block)

    def specs(self, values: Spec) -> Quantised:
        *rows, inputs = values.shape
        block = self.block or (1, inputs)
        if self.name != "int4":
            return in_blocks(values, INT8 if self.name == "int8" else FP8, block)
        words: Any = replace(values, shape=(*rows, block[1] // 8, inputs // block[1]), fixed=WORD)
        scales: Any = replace(vector(*rows, inputs // block[1]), fixed=np.dtype(jnp.bfloat16))
        return Packed(words, scales, vector(*rows[:-1], inputs))


def packing_of(tree: Any) -> str | None:
    """The name of the fewest bits in some specs or params, if any of their matrices is quantised."""
    return found.name if (found := Packing.of(tree)) else None


def precision_of(tree: Any, dtype: np.dtype) -> str:
    return " and ".join(filter(None, (dtype.name, packing_of(tree))))


def quantised(supply: Supply, how: Quantisation | None) -> Supply:
    """`supply`, with each matrix rounded as it is read."""
    if how is None:
        return supply
    if (stored := packing_of(supply.specs)) in KINDS:
        groups = {_group_of(x) for x in parameters(supply.specs).values() if isinstance(x, Quantised)}
        if stored != how.kind or how.group_size not in {None, *groups}:
            raise ZooError(
                f"This model is already in {stored}, and rounding it again would add to the error. "
                "Load it without quantize and group_size, or quantise the original."
            )
        return supply
    specs = how.specs(supply.specs)
    before, after = parameters(supply.specs), parameters(specs)

    def read(path: str, index: Index) -> Any:
        found, wanted = supply.read(path, index), after[path]
        if wanted is before[path] or not isinstance(wanted, Quantised):
            return found
        matrix = np.asarray(_widened(found)) if isinstance(found, Quantised) else found.values
        rounded = (to_int4 if isinstance(wanted, Packed) else to_int8)(matrix, _group_of(wanted))
        if not np.isfinite(rounded.scales).all():
            raise ZooError(f"{path} has values that are not finite, so it cannot be quantised.")
        return rounded

    return Supply(specs, read)


def _group_of(matrix: Any) -> int:
    return int(matrix.shape[-1] // matrix.scales.shape[-1])


@jax.jit
def _widened(matrix: Dense) -> Any:
    return computing_in(np.dtype(np.float32), matrix).array()
