"""Finding a checkpoint's files: its weights, whole or in shards, and the files beside them."""

import json
import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from zoo.convert.containers import Tensor, orbax
from zoo.convert.onnx import OnnxFile
from zoo.convert.rwkv.gguf import read_gguf
from zoo.convert.sources import WEIGHT_SUFFIXES, Place, Source, locate
from zoo.convert.sources.place import Folder
from zoo.errors import ZooError, explained

DEMO = "demo"
_STANDARD_NAMES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)


@dataclass(frozen=True)
class Checkpoint:
    place: Place
    weights: str
    """The name of the file of tensors, or of the index of its shards."""
    beside: frozenset[str]
    """The files that belong with it. A lone `.pth` has none, whatever shares its folder."""

    @property
    def label(self) -> str:
        return self.place.label(self.weights)

    @property
    def is_remote_and_sharded(self) -> bool:
        return self.weights.endswith(".index.json") and not isinstance(self.place, Folder)

    def json(self, name: str) -> dict[str, Any]:
        """A JSON file beside the weights; empty if there is none."""
        return read_json(self.place, name) if name in self.beside else {}

    def tensors(self, *, values: bool = True) -> dict[str, Tensor]:
        if self.weights == orbax.FOLDER:
            return orbax.read_tensors(self.place.fetch(self.weights))
        if self.weights.endswith((".rwkv", ".pqth")):
            raise ZooError(
                f"{self.label} is rwkvstic's, and holds no plain weights. Convert the original .pth."
            )
        if self.weights.endswith(".gguf"):
            return read_gguf(self.place.fetch(self.weights), self.label)
        if not self.weights.endswith(".index.json"):
            return self.place.container(self.weights, values=values).tensors
        shards = read_json(self.place, self.weights).get("weight_map")
        if not isinstance(shards, dict) or not all(map(_is_plain_name, shards.values())):
            raise ZooError(f"{self.label} must have a weight_map from tensors to files in its own folder.")
        tensors: dict[str, Tensor] = {}
        for shard in sorted(set(shards.values())):
            found = self.place.container(shard, values=values).tensors
            if twice := found.keys() & tensors.keys():
                raise ZooError(f"{min(twice)} is in more than one shard of {self.label}.")
            tensors |= found
        return tensors


def find_checkpoint(source: Source, revision: str | None = None) -> Checkpoint:
    """Locate `source`, downloading no weights yet."""
    place, name = locate(Path(str(resources.files("zoo") / DEMO)) if source == DEMO else source, revision)
    if name is not None and re.search(r"-\d{5}-of-\d{5}\.", name):
        raise ZooError(f"{place.label(name)} is one shard of a checkpoint. Load the folder that holds it.")
    if name is not None and name.endswith(".onnx"):
        inside = OnnxFile.at(place.fetch(name), place.label(name))
        return Checkpoint(inside, "", frozenset(inside.files()))
    if name is not None and name not in _STANDARD_NAMES:
        return Checkpoint(place, name, frozenset())
    files = place.files()
    if name is None and isinstance(place, Folder) and orbax.is_checkpoint(place.path / orbax.FOLDER):
        return Checkpoint(place, orbax.FOLDER, frozenset(files))
    folder, _, name = (name or _only_weights(place, files)).rpartition("/")
    if folder:
        return find_checkpoint(place.label(folder), revision)
    return Checkpoint(place, name, frozenset(files))


def read_json(place: Place, name: str) -> dict[str, Any]:
    with explained(f"{place.label(name)} is not valid JSON", ValueError, RecursionError):
        content = json.loads(place.read(name))
    if not isinstance(content, dict):
        raise ZooError(f"{place.label(name)} must hold a JSON object.")
    return content


def _only_weights(place: Place, files: list[str]) -> str:
    if {"run.json", "metrics.jsonl"} <= set(files):
        raise ZooError(
            f"{place.label()} is a training run. Name the `model` folder in it; or load its base, and "
            "give this as the adapter, or its state.pth as the state."
        )
    found = [name for name in _STANDARD_NAMES if name in files][:1]
    found = found or [name for name in files if _is_weights(name.rpartition("/")[2])]
    if not found:
        raise ZooError(f"{place.label()} holds no checkpoint: no file ends in {', '.join(WEIGHT_SUFFIXES)}.")
    if len(found) > 1:
        listing = "".join(f"\n  {place.label(name)}" for name in found)
        raise ZooError(f"{place.label()} holds {len(found)} checkpoints. Name one:{listing}")
    return found[0]


def _is_weights(name: str) -> bool:
    return name.endswith(WEIGHT_SUFFIXES) and not name.startswith((".", "exit_gate."))


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..") and not set(name) & set("/\\:\0")
