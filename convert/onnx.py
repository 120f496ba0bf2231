"""An exported ONNX file as a model. onnxruntime runs the layers, and zoo the head and the sampler."""

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from zoo.convert.containers import Container, Tensor
from zoo.convert.sources.place import Place
from zoo.errors import ZooError, explained, extra
from zoo.layers.steering import Hooks
from zoo.layers.timeline import Timeline
from zoo.models import register, rwkv
from zoo.pytree import by_path
from zoo.weights import Dense

HEAD, START, NEXT = "head.values", "tuned_state", "next."


@dataclass(frozen=True)
class OnnxConfig(rwkv.RWKVConfig):
    file: str = ""
    modified: int = 0
    """A file that is written again is another model."""


class Params(NamedTuple):
    head: Dense
    tuned_state: Any


@dataclass(frozen=True)
class OnnxFile(Place):
    """Its metadata hold the small files of a saved model."""

    path: Path
    entries: dict[str, str]
    tensors: dict[str, Tensor]

    @classmethod
    def at(cls, path: Path, label: str) -> Self:
        onnx = extra("onnx", "onnx")
        with explained(f"{label} is truncated, damaged or not ONNX", Exception):
            proto = onnx.load(path, load_external_data=False)
            entries = {entry.key: entry.value for entry in proto.metadata_props}
            kept = (x for x in proto.graph.initializer if x.name in (HEAD, START))
            arrays = {x.name: onnx.numpy_helper.to_array(x, str(path.parent)) for x in kept}
        if "config.json" not in entries:
            raise ZooError(f"{label} was not exported by zoo. Convert the original checkpoint.")
        with explained(f"{label} has damaged metadata", ValueError, LookupError, TypeError):
            metadata = json.loads(entries["config.json"])
            metadata["config"] |= {"file": str(path), "modified": path.stat().st_mtime_ns}
        entries["config.json"] = json.dumps(metadata | {"family": FAMILY.name})
        return cls(
            path,
            entries,
            {name: Tensor.computed(name, x.dtype, x.shape, x.view) for name, x in arrays.items()},
        )

    def label(self, name: str = "") -> str:
        return str(self.path)

    def files(self) -> list[str]:
        return list(self.entries)

    def fetch(self, name: str) -> Path:
        return self.path

    def read(self, name: str) -> bytes:
        return self.entries[name].encode()

    def container(self, name: str, *, values: bool = True) -> Container:
        return Container(self.tensors, {})


@functools.cache
def session(config: OnnxConfig) -> Any:
    """A compiled program may call it at any time, so it stays for the life of the process."""
    runtime = extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    providers = [name for name in runtime.get_available_providers() if name.startswith(("CUDA", "CPU"))]
    with explained(f"onnxruntime cannot open {config.file}", Exception):
        return runtime.InferenceSession(config.file, options, providers)


def _specs(config: OnnxConfig) -> Params:
    whole = rwkv.FAMILY.specs(config)
    return Params(whole.head, whole.tuned_state)


def _hidden(
    config: OnnxConfig,
    params: Params,
    tokens: jax.Array,
    memory: Any,
    timeline: Timeline,
    kernels: Any,
    hooks: Hooks,
) -> tuple[jax.Array, Any, Hooks]:
    if jax.tree.leaves(hooks) or timeline.resets is not None:
        raise ZooError(
            "An ONNX model has no steering, activations or segment_ids. Load the original checkpoint."
        )
    run, names = session(config).run, list(by_path(memory))

    def on_host(tokens: Any, mask: Any, arrays: list[Any]) -> Any:
        hidden, arrays = np.zeros((*tokens.shape, config.width), np.float32), list(map(np.array, arrays))
        for row, t in np.argwhere(np.broadcast_to(True if mask is None else mask, tokens.shape)):
            feed = {name: x[:, row : row + 1] for name, x in zip(names, arrays, strict=True)}
            token = np.asarray(tokens)[row, t : t + 1]
            if not 0 <= token[0] < config.vocab_size:
                hidden[row, t:] = np.nan
                continue
            hidden[row, t], *after = run(
                ["hidden", *(NEXT + name for name in names)], feed | {"token": token}
            )
            for x, new in zip(arrays, after, strict=True):
                x[:, row : row + 1] = new
        return hidden, arrays

    arrays, structure = jax.tree.flatten(memory)
    shapes = jax.ShapeDtypeStruct((*tokens.shape, config.width), np.float32), arrays
    hidden, arrays = jax.pure_callback(
        on_host, shapes, tokens, timeline.mask, arrays, vmap_method="sequential"
    )
    return hidden, jax.tree.unflatten(structure, arrays), hooks


FAMILY = replace(
    rwkv.FAMILY,
    name="rwkv-onnx",
    config_type=OnnxConfig,
    presets={},
    specs=_specs,
    hidden=_hidden,
    recurrence=lambda config: None,
    fused=lambda config: None,
    holds_weights=False,
)
register(FAMILY)
