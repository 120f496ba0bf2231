"""LoRA adapters: their file, and putting them on a model or into its weights."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from zoo.atomic import replacing
from zoo.convert.containers import write_safetensors
from zoo.convert.native import check_version
from zoo.convert.plan import refuse_leftovers, take
from zoo.convert.sources import Source, locate
from zoo.convert.states import check_replaceable
from zoo.convert.weights import about
from zoo.errors import ZooError, explained
from zoo.models import Config, family_of
from zoo.pytree import by_path, dotted
from zoo.weights import ByInput, Dense, Quantised
from zoo.weights.adapted import Adapted, adapted_in, map_adaptable
from zoo.weights.supply import Index, Supply, parameters

FORMAT, VERSION, FILE = "zoo-adapter", 1, "adapter.safetensors"
_UNMERGEABLE = "An adapter cannot merge into quantised or offloaded matrices. Load the base without those."


class Adapter(NamedTuple):
    arrays: Mapping[str, Any]
    """`PATH.down` and `PATH.up` for each matrix, and any parameters that were trained whole."""
    scale: float
    base: int
    """The fingerprint of the checkpoint that it suits."""

    @classmethod
    def read(cls, source: Source, config: Config, fingerprint: int) -> Self:
        """From a file, or a folder or repository that has one by its usual name."""
        place, name = locate(source)
        tensors, metadata = place.container(name or FILE)
        with about(str(source)):
            if metadata.get("format") != FORMAT:
                raise ZooError("It is not an adapter that zoo wrote. For an RWKV LoRA, convert with --lora.")
            check_version(metadata.get("format_version"), VERSION)
            with explained("It is damaged", KeyError, ValueError):
                scale, base = float(metadata["scale"]), int(metadata["base"], 16)
            if base != fingerprint:
                raise ZooError(
                    "It was trained on another base. An adapter suits only the checkpoint that it began from."
                )
            arrays = {
                name: np.array(take(tensors, name, shape).view(), np.float32)
                for name, shape in _shapes(config, tensors).items()
            }
            refuse_leftovers(tensors, config)
            if not (arrays and math.isfinite(scale) and all(np.isfinite(x).all() for x in arrays.values())):
                raise ZooError("It is damaged: it is empty, or has values that are not finite.")
        return cls(arrays, scale, base)

    @classmethod
    def of(cls, config: Config, params: Any, base: int) -> Self:
        pairs = adapted_in(params)
        if not pairs:
            raise ZooError("This model has no adapter.")
        arrays = {f"{path}.{half}": getattr(x, half) for path, x in pairs.items() for half in ("down", "up")}
        whole = {
            path: x
            for path, x in by_path(params).items()
            if path.startswith(family_of(config).always_trained)
        }
        return cls(arrays | whole, next(iter(pairs.values())).scale, base)

    def write(self, path: Source) -> None:
        metadata = {
            "format": FORMAT,
            "format_version": str(VERSION),
            "scale": repr(self.scale),
            "base": f"{self.base:016x}",
        }
        with replacing(check_replaceable(path, FORMAT, "an adapter")) as scratch:
            write_safetensors(self.arrays, scratch, metadata)

    def on(self, params: Any) -> Any:
        def adapted(path: str, matrix: Any) -> Any:
            pair = self._pair(path)
            return Adapted(matrix, *pair, self.scale) if pair else matrix

        params = jax.tree.map_with_path(lambda keys, x: self.arrays.get(dotted(keys), x), params)
        return map_adaptable(adapted, params)

    def merged_into(self, supply: Supply) -> Supply:
        """Each sum is in float32, so it is rounded only once."""
        if any(isinstance(x, Quantised) and self._pair(path) for path, x in parameters(supply.specs).items()):
            raise ZooError(_UNMERGEABLE)

        def read(path: str, index: Index) -> Any:
            found = self.arrays[path] if path in self.arrays else supply.read(path, index)
            if not (pair := self._pair(path)):
                return found
            return Dense(found.values.astype(np.float32) + self.scale * pair[1][index] @ pair[0][index])

        return replace(supply, read=read, mapped=None)

    def _pair(self, path: str) -> tuple[Any, Any] | None:
        return (
            (self.arrays[f"{path}.down"], self.arrays[f"{path}.up"])
            if f"{path}.down" in self.arrays
            else None
        )


def merged(_: str, matrix: Dense | Adapted) -> Dense:
    if not isinstance(matrix, Adapted):
        return matrix
    if type(matrix.base) not in (Dense, ByInput):
        raise ZooError(_UNMERGEABLE)
    change, values = matrix.change(), matrix.base.values
    total = values + (change.mT if isinstance(matrix.base, ByInput) else change)
    return type(matrix.base)(jax.device_put(total.astype(values.dtype), values.sharding))  # type: ignore[no-any-return]


def trained_fingerprint(base: int, arrays: Mapping[str, Any]) -> int:
    """Of a model after training, so that it refuses the states of the model before."""
    digest = hashlib.sha256(base.to_bytes(8))
    for name in sorted(arrays):
        x = arrays[name].ravel()
        digest.update(np.asarray(x[:: x.size // 4096 | 1], np.float32).tobytes())
    return int.from_bytes(digest.digest()[:8])


def adaptable(config: Config) -> dict[str, Any]:
    """The specs of the large matrices in the layers, routed experts apart."""
    family = family_of(config)
    stacks: dict[str, Any] = {
        path: x for path, x in parameters(family.specs(config)).items() if isinstance(x, Dense)
    }
    return {
        path: x
        for path, x in stacks.items()
        if len(x.shape) == 3 and not x.values.sensitive and not path.startswith(family.untrained)
    }


def _shapes(config: Config, tensors: Mapping[str, Any]) -> dict[str, Index]:
    family, shapes = family_of(config), dict[str, Index]()
    for path, matrix in adaptable(config).items():
        if down := tensors.get(f"{path}.down"):
            (layers, outputs, inputs), rank = matrix.shape, down.shape[-2:-1]
            shapes |= {f"{path}.down": (layers, *rank, inputs), f"{path}.up": (layers, outputs, *rank)}
    return shapes | {
        path: x.shape
        for path, x in by_path(family.specs(config)).items()
        if path.startswith(family.always_trained)
    }
