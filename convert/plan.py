"""Which stored tensors make up each parameter, and reading them in."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from zoo.convert.containers import Tensor
from zoo.errors import ZooError
from zoo.layers.steering import Steering
from zoo.models import Config
from zoo.pytree import by_path
from zoo.weights import DTYPES, FP8
from zoo.weights.supply import Index, Supply, parameters

_SAMPLES = 256
_MOST_PARTS = 1024  # Sampling every expert would read much of a checkpoint.


@dataclass(frozen=True)
class Plan:
    config: Config
    specs: Any
    parts: Mapping[str, Sequence[Tensor | None]]
    """For each parameter's path, the equal pieces that fill it in order. `None` is zeros."""
    saved_fingerprint: int | None = None
    constants: Sequence[float] = ()
    """Numbers in the config that shape a state, and that no tensor shows."""
    steering: Any = field(default_factory=Steering)
    """With a `Tensor` for each array."""
    skipped: Sequence[str] = ()
    """The stored tensors that the model has no use for."""
    is_mappable: bool = False
    """Whether its file holds the parameters as memory does."""

    def stored_dtype(self) -> np.dtype:
        """The dtype of most of the matrices' values, FP8 apart."""
        sizes: Counter[np.dtype] = Counter()
        for path, spec in by_path(self.specs).items():
            for tensor in filter(None, self.parts[path] if spec.is_matrix else ()):
                sizes[tensor.dtype if tensor.dtype in DTYPES else DTYPES[0]] += tensor.size
        return sizes.most_common(1)[0][0]

    def fingerprint(self) -> int:
        """A hash of `constants` and of evenly spaced values from each tensor, in any layout or dtype.

        Saved states hold it, so it must never change.
        """
        if self.saved_fingerprint is not None:
            return self.saved_fingerprint
        some = (x for parts in self.parts.values() for x in parts[:: len(parts) // _MOST_PARTS + 1] if x)
        samples = (x.view().flat[:: x.size // _SAMPLES | 1].astype("<f4") for x in some)
        digests = sorted(hashlib.sha256(sample.tobytes()).digest() for sample in samples)
        digests.append(np.array(self.constants, "<f8").tobytes())
        return int.from_bytes(hashlib.sha256(b"".join(digests)).digest()[:8], "big")

    def supply(self) -> Supply:
        nodes, specs = parameters(self.specs), by_path(self.specs)

        def array(path: str, index: Index) -> np.ndarray:
            shape, parts = specs[path].shape, self.parts[path]
            inner, size = shape[len(index) :], math.prod(shape) // len(parts)
            if math.prod(inner) > size:
                return np.concatenate([_values(part, (size,)) for part in parts], dtype=np.float32).reshape(
                    inner
                )
            which, at = divmod(
                int(np.ravel_multi_index(index, shape[: len(index)])), size // math.prod(inner)
            )
            found: np.ndarray = _values(parts[which], (size // math.prod(inner), *inner))[at]
            return found

        def filled(path: str, read: Callable[[str], np.ndarray]) -> Any:
            return jax.tree.unflatten(
                jax.tree.structure(nodes[path]), map(read, by_path({path: nodes[path]}))
            )

        def mapped(path: str) -> Any:
            is_whole = all(len(self.parts[name]) == 1 for name in by_path({path: nodes[path]}))
            return filled(path, partial(array, index=())) if is_whole else None

        return Supply(
            self.specs,
            lambda path, index: filled(path, partial(array, index=index)),
            mapped if self.is_mappable else None,
        )

    def read_steering(self) -> Steering:
        steering: Steering = jax.tree.map(
            lambda x: np.array(x.view(), np.float32), self.steering, is_leaf=lambda x: isinstance(x, Tensor)
        )
        return steering


def _values(part: Tensor | None, shape: Index) -> np.ndarray:
    return np.zeros(shape, np.float32) if part is None else part.view().reshape(shape)


def take(
    tensors: dict[str, Tensor],
    name: str,
    shape: tuple[int, ...],
    *,
    exact: bool = True,
    dtype: np.dtype | None = None,
) -> Tensor:
    """Remove a tensor that must be there with `shape`; unless `exact`, flat or with extra 1s will do.

    Unless it is to have a `dtype`, it must hold floats.
    """
    if name not in tensors:
        raise ZooError(f"The tensor {name} is missing.")
    tensor = tensors.pop(name)
    if dtype is not None and tensor.dtype != dtype:
        wanted = "FP8" if dtype == FP8 else dtype
        raise ZooError(
            f"The tensor {tensor.name} has scales, and holds {tensor.dtype} values in place of {wanted}."
        )
    if dtype is None and tensor.dtype not in (*DTYPES, np.float64):
        raise ZooError(
            f"The tensor {tensor.name} holds {tensor.dtype} values; weights must be 16- to 64-bit floats, "
            "or in a GLM block FP8, with its scales and a quantization_config."
        )
    loose = _squeezed(tensor.shape) in (_squeezed(shape), (math.prod(shape),))
    if tensor.shape != shape and (exact or not loose):
        raise ZooError(
            f"The tensor {tensor.name} has the shape {list(tensor.shape)}, where {list(shape)} fits the rest."
        )
    return tensor if tensor.shape else tensor._replace(shape=(1,), strides=(1,))


def refuse_leftovers(tensors: Mapping[str, Tensor], config: Config) -> None:
    """A tensor that nothing reads means another architecture, which would run and give wrong text."""
    if names := [tensor.name for tensor in tensors.values()]:
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        raise ZooError(f"Unknown tensors, which {config.name} does not have: {', '.join(names[:4])}{more}.")


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)
