"""The folder that `Model.save` writes. `docs/formats.md` describes it."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from zoo.atomic import filling
from zoo.convert.containers import Tensor, write_safetensors
from zoo.convert.plan import Plan, refuse_leftovers, specs_of, take
from zoo.convert.sources import Source, local_path
from zoo.errors import ZooError, explained
from zoo.layers.steering import Ablation, Steering
from zoo.models import FAMILIES, Config, Network
from zoo.pytree import by_path
from zoo.weights import DTYPES, FP8, BlockScaled, map_matrices

FORMAT, VERSION = "zoo", 1
_MALFORMED = "Its config.json has a missing or unknown entry"


def is_native(metadata: Mapping[str, Any]) -> bool:
    return metadata.get("format") == FORMAT


def check_version(found: object, known: int) -> None:
    if str(found) != str(known):
        raise ZooError(
            f"It has format version {found}, and this release reads version {known}. Upgrade zoo-jax."
        )


def read_config(metadata: Mapping[str, Any]) -> Any:
    check_version(metadata.get("format_version"), VERSION)
    with explained(_MALFORMED, KeyError, TypeError, ValueError):
        return FAMILIES[metadata["family"]].config_type(**metadata["config"])


def plan(config: Config, metadata: Mapping[str, Any], stored: Mapping[str, Tensor]) -> Plan:
    with explained(_MALFORMED, LookupError, TypeError, ValueError, ArithmeticError):
        fingerprint = int(metadata["fingerprint"], 16) % 2**64
        block = tuple(map(int, metadata["fp8_block"])) if metadata.get("fp8_block") else None
        specs, tensors = specs_of(config, stored, block), dict(stored)  # type: ignore[arg-type]
    parts = {
        path: [take(tensors, path, spec.shape, fp8=spec.is_fp8)] for path, spec in by_path(specs).items()
    }
    steering = _steering(config, tensors)
    refuse_leftovers(tensors, config)
    return Plan(config, parts, fingerprint, fp8_block=block, steering=steering)  # type: ignore[arg-type]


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


def vacant(folder: Source) -> Path:
    """`folder`, if saving there would destroy nothing."""
    path = local_path(folder)
    with explained(f"Cannot write {path}", OSError):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise ZooError(f"{path} already exists and is not an empty folder. Remove it, or choose another.")
    return path


def save(
    folder: Source, network: Network, fingerprint: int, entries: Mapping[str, Any], files: Mapping[str, bytes]
) -> None:
    """Write the model, with more `entries` in its `config.json` and more `files` beside it."""
    config, arrays = network.config, by_path(map_matrices(lambda weight: weight.plain(), network.params))
    nodes = jax.tree.leaves(network.params, is_leaf=lambda x: isinstance(x, BlockScaled))
    block = next((x.block for x in nodes if isinstance(x, BlockScaled)), None)
    specs = by_path(specs_of(config, arrays, block))
    shapes = [{path: x.shape for path, x in side.items()} for side in (specs, arrays)]
    for path, _ in shapes[0].items() ^ shapes[1].items():
        raise ZooError(f"The params do not fit the config at {path}, so the saved model could not be loaded.")
    for path, array in arrays.items():
        if array.dtype not in ([FP8] if specs[path].is_fp8 else DTYPES):
            raise ZooError(f"{path} holds {array.dtype} values, so the saved model could not be loaded.")
    arrays |= by_path({"steering": network.steering})
    metadata = {
        "format": FORMAT,
        "format_version": VERSION,
        "family": network.family.name,
        "config": dataclasses.asdict(config),  # type: ignore[call-overload]
        "fingerprint": f"{fingerprint:016x}",
        **({"fp8_block": block} if block else {}),
        **entries,
    }
    with filling(vacant(folder), last="config.json") as scratch:
        write_safetensors(arrays, scratch / "model.safetensors", {"format": FORMAT})
        for name, data in {**files, "config.json": as_json(metadata)}.items():
            (scratch / name).write_bytes(data)


def as_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
