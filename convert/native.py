"""The folder that `Model.save` writes. `docs/formats.md` describes it."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo.convert.containers import Tensor, shards
from zoo.convert.plan import Plan, refuse_leftovers, take
from zoo.errors import ZooError, explained
from zoo.layers.steering import Ablation, Steering
from zoo.models import FAMILIES, Config, family_of
from zoo.models.family import require_weights
from zoo.pytree import by_path
from zoo.weights import DTYPES, FP8, BlockScaled, Spec, map_matrices, map_named_matrices
from zoo.weights.adapted import adapted_in
from zoo.weights.offloaded import is_offloaded
from zoo.weights.quantising import INT8, WORD, Packing
from zoo.weights.specs import in_blocks
from zoo.weights.supply import Supply, cast, parameters, stack_of

FORMAT, VERSION = "zoo", 2
_MALFORMED = "Its config.json has a missing or unknown entry"


def is_native(metadata: Mapping[str, Any]) -> bool:
    return metadata.get("format") == FORMAT


def check_version(found: object, newest: int) -> None:
    if str(found) not in map(str, range(1, newest + 1)):
        raise ZooError(
            f"It has format version {found}, and this release reads up to version {newest}. Upgrade zoo-jax."
        )


def read_config(metadata: Mapping[str, Any]) -> Any:
    check_version(metadata.get("format_version"), VERSION)
    with explained(_MALFORMED, KeyError, TypeError, ValueError):
        return FAMILIES[metadata["family"]].config_type(**metadata["config"])


def plan(config: Config, metadata: Mapping[str, Any], stored: Mapping[str, Tensor]) -> Plan:
    tensors = dict(stored)
    with explained(_MALFORMED, LookupError, TypeError, ValueError, ArithmeticError):
        fingerprint = int(metadata["fingerprint"], 16) % 2**64
        block = tuple(map(int, metadata["fp8_block"])) if metadata.get("fp8_block") else None
        specs = _specs_like(config, {name.removesuffix(".0"): x for name, x in stored.items()}, block)

    def pieces(path: str, spec: Spec) -> list[Tensor]:
        if f"{path}.0" in tensors:
            return [
                take(tensors, f"{path}.{i}", spec.shape[1:], dtype=spec.packed) for i in range(spec.shape[0])
            ]
        return [take(tensors, path, spec.shape, dtype=spec.packed)]

    parts = {path: pieces(path, spec) for path, spec in by_path(specs).items()}
    steering = _steering(config, tensors)
    refuse_leftovers(tensors, config)
    return Plan(config, specs, parts, fingerprint, steering=steering, is_mappable=True)


def _specs_like(config: Config, arrays: Mapping[str, Any], fp8_block: Any) -> Any:
    """The family's specs, with each matrix held as the arrays at its path suggest."""

    def held(path: str, weight: Any) -> Any:
        values, scales, inputs = arrays.get(f"{path}.values"), arrays.get(f"{path}.scales"), weight.shape[-1]
        if values is None or scales is None or path == "embedding":
            return weight
        if values.dtype not in (INT8, WORD):
            return in_blocks(weight.values, FP8, fp8_block) if fp8_block else weight
        group, spare = divmod(inputs, scales.shape[-1])
        if spare or (values.dtype == WORD and group % 8):
            raise ZooError(f"The scales of {path} do not divide its {inputs} inputs.")
        return (
            Packing("int4", (1, group)).specs(weight.values)
            if values.dtype == WORD
            else in_blocks(weight.values, INT8, (1, group))
        )

    return map_named_matrices(held, family_of(config).specs(config))


def _steering(config: Config, tensors: dict[str, Tensor]) -> Steering:
    found: dict[str, Any] = {}
    for mode, outer in (("outputs", ()), ("layers", (config.layers,))):
        if (name := f"steering.{mode}.directions") in tensors:
            directions: Any = take(tensors, name, (*outer, *tensors[name].shape[-2:-1], config.width))
            scale: Any = take(tensors, f"steering.{mode}.scale", (1,)).row(0)
            found[mode] = Ablation(directions, scale)
    if "steering.added" in tensors:
        found["added"] = take(tensors, "steering.added", (config.layers, config.width))
    return Steering(**found)


def supply_of(config: Config, params: Any) -> tuple[Supply, Any]:
    """A model's params as a supply, and their shapes as they are saved. It raises unless they would load."""

    require_weights(config)
    if adapted_in(params):
        raise ZooError("This model has an adapter. Save that with save_adapter, or all with merge().save.")

    def whole(weight: Any) -> Any:
        if not is_offloaded(weight):
            return jax.eval_shape(type(weight).plain, weight)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((weight.shape[0], *x.shape[1:]), x.dtype), weight.hosted
        )

    shapes = map_matrices(whole, params)
    arrays = by_path(shapes)
    specs = _specs_like(config, arrays, fp8_block_of(shapes))
    wanted = by_path(specs)
    sides = [{path: x.shape for path, x in side.items()} for side in (wanted, arrays)]
    for path, _ in sides[0].items() ^ sides[1].items():
        raise ZooError(f"The params do not fit the config at {path}, so the saved model could not be loaded.")
    for path, x in arrays.items():
        if x.dtype not in (DTYPES if wanted[path].packed is None else [wanted[path].packed]):
            raise ZooError(f"{path} holds {x.dtype} values, so the saved model could not be loaded.")
    return Supply.of(specs, params), shapes


def fp8_block_of(tree: Any) -> tuple[int, int] | None:
    scaled = (x for x in parameters(tree).values() if isinstance(x, BlockScaled))
    return next((x.block for x in scaled if getattr(x.values, "packed", x.values.dtype) == FP8), None)


def config_file(config: Config, fingerprint: int, shapes: Any, entries: Mapping[str, Any]) -> bytes:
    """`config.json`, with more `entries`."""
    block = fp8_block_of(shapes)
    metadata = {
        "format": FORMAT,
        "format_version": VERSION,
        "family": family_of(config).name,
        "config": dataclasses.asdict(config),  # type: ignore[call-overload]
        "fingerprint": f"{fingerprint:016x}",
        **({"fp8_block": block} if block else {}),
    }
    return as_json(metadata | dict(entries))


def write_weights(folder: Path, supply: Supply, shapes: Any, steering: Steering) -> None:
    """A stack that would overfill a shard is stored a layer at a time."""
    edits = {name: np.atleast_1d(x) for name, x in by_path({"steering": steering}).items()}
    whole, stored = by_path(shapes), dict[str, Any]()
    cut = {name for name, x in whole.items() if shards.bytes_of(x) > shards.SHARD_BYTES and x.ndim > 2}
    for name, x in whole.items():
        layer = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
        stored |= {f"{name}.{i}": layer for i in range(x.shape[0])} if name in cut else {name: x}

    def pieces() -> Iterator[tuple[str, np.ndarray]]:
        for path, node in parameters(supply.specs).items():
            for index in np.ndindex(stack_of(node)):
                for name, x in by_path({path: supply.read(path, index)}).items():
                    if name in cut and not index:
                        yield from (
                            (f"{name}.{i}", cast(row, whole[name].dtype, name)) for i, row in enumerate(x)
                        )
                    else:
                        yield f"{name}.{index[0]}" if name in cut else name, cast(x, whole[name].dtype, name)
        yield from edits.items()

    shards.write_shards(folder, stored | edits, pieces(), {"format": FORMAT})


def as_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
