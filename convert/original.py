"""Writing parameters back out under the names that a family's own tools read."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from zoo.pytree import by_path
from zoo.weights.supply import Supply, cast, parameters, stack_of


class Target(NamedTuple):
    """A stored tensor. Those of one parameter take equal parts of it, in order."""

    name: str | None
    """`None` leaves its part out. Parameters that name the same tensor fill it in turn."""
    shape: tuple[int, ...]
    turned: bool = False
    """Whether it has the parameter's last two axes swapped."""


Targets = Mapping[str, Sequence[Target]]


class Original:
    """A vector takes the matrices' dtype where that loses nothing, as it does in released files."""

    def __init__(self, supply: Supply, dtype: np.dtype, targets: Targets) -> None:
        self._supply, self._targets = supply, targets
        self.shapes: dict[str, Any] = {}
        for path, node in parameters(supply.specs).items():
            for leaf, spec in by_path({path: node}).items():
                kind = spec.dtype(dtype)
                if leaf == path and leaf in targets and _is_exact(supply.read(path, ()), dtype):
                    kind = dtype
                self.shapes |= {
                    x.name: jax.ShapeDtypeStruct(x.shape, kind) for x in targets.get(leaf, ()) if x.name
                }

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for path, node in parameters(self._supply.specs).items():
            for leaf, spec in by_path({path: node}).items():
                targets, stack = self._targets.get(leaf, ()), stack_of(node)
                entries = (by_path({path: self._supply.read(path, i)})[leaf] for i in np.ndindex(stack))
                for target, part in zip(
                    targets, _regrouped(entries, math.prod(stack), len(targets)), strict=False
                ):
                    if target.name:
                        part = part.reshape(-1, *spec.shape[-2:]).mT if target.turned else part
                        yield (
                            target.name,
                            cast(part, self.shapes[target.name].dtype, leaf).reshape(-1, *target.shape[1:]),
                        )


def _regrouped(entries: Iterator[np.ndarray], count: int, parts: int) -> Iterator[np.ndarray]:
    for entry in entries:
        if count > parts:
            yield np.stack([entry, *(next(entries) for _ in range(count // parts - 1))])
        else:
            yield from entry.reshape(parts // count, -1)


def _is_exact(values: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(dtype).astype(np.float32), values.astype(np.float32))
