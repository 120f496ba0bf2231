"""A writer for each format. None holds more than a few matrices in memory."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo.convert import native, text
from zoo.convert.checkpoint import find_checkpoint
from zoo.convert.containers import orbax
from zoo.convert.containers.pth import write_pth
from zoo.convert.containers.shards import write_shards
from zoo.convert.glm import export as glm
from zoo.convert.original import Original, Target, Targets
from zoo.convert.output import write_files
from zoo.convert.rwkv import export as rwkv
from zoo.convert.saving import write_folder
from zoo.convert.transformer import looping, names
from zoo.convert.transformer.config import metadata_of
from zoo.errors import ZooError, extra
from zoo.exporting.onnx import write_onnx
from zoo.exporting.stablehlo import write_programs
from zoo.model import Model
from zoo.models.alodlm import ALoDLMConfig
from zoo.models.glm import GLMConfig
from zoo.models.rwkv import RWKVConfig
from zoo.pytree import by_path
from zoo.weights.supply import Supply, shapes_of


class Format(NamedTuple):
    write: Callable[[Path, Model, Supply, np.dtype], None]
    is_original: bool = False
    """Whether other tools read it, so that it can hold neither steering nor our quantised matrices."""
    is_file: bool = False


def _safetensors(folder: Path, model: Model, supply: Supply, dtype: np.dtype) -> None:
    write_folder(folder, model, supply, shapes_of(supply.specs, dtype))


def _orbax(folder: Path, model: Model, supply: Supply, dtype: np.dtype) -> None:
    """Orbax takes whole arrays, so it is given those of a mapped file."""
    extra("orbax.checkpoint", "orbax")
    with tempfile.TemporaryDirectory(dir=folder) as name:
        _safetensors(Path(name), model, supply, dtype)
        tensors = find_checkpoint(name).tensors()
        orbax.write_arrays(folder / orbax.FOLDER, {key: x.view() for key, x in tensors.items()})
        for file in sorted(Path(name).iterdir(), key=lambda file: file.name == "config.json"):
            if not file.name.startswith("model"):
                file.replace(folder / file.name)


def _stablehlo(folder: Path, model: Model, supply: Supply, dtype: np.dtype) -> None:
    write_programs(folder, model.replace(params=shapes_of(supply.specs, dtype)))
    _safetensors(folder, model, supply, dtype)


def _pth(file: Path, model: Model, supply: Supply, dtype: np.dtype) -> None:
    if not isinstance(model.config, RWKVConfig):
        raise ZooError(f"A .pth is RWKV's layout. For {model.config.name}, use --format hf.")
    write_pth(file, Original(supply, dtype, rwkv.targets(model.config, supply.specs)).tensors())


def _hf(folder: Path, model: Model, supply: Supply, dtype: np.dtype) -> None:
    config: Any = model.config
    files = _text_files(model)
    targets: Targets
    if isinstance(config, RWKVConfig):
        if config.version != "4":
            raise ZooError(f"transformers has no {config.name} of its own. Use --format pth.")
        targets, metadata = rwkv.for_transformers(rwkv.targets(config, supply.specs)), rwkv.metadata(config)
    elif isinstance(config, GLMConfig):
        targets, metadata = (
            glm.targets(config, supply.specs),
            glm.metadata(config, native.fp8_block_of(supply.specs)),
        )
    else:
        every = {
            path: [Target(*x) for x in names.sources(config, path, spec.shape)]
            for path, spec in by_path(supply.specs).items()
        }
        gate = {path: every.pop(path) for path in list(every) if path.startswith("gate.")}
        targets, metadata = every, metadata_of(config)
        if isinstance(config, ALoDLMConfig):
            write_pth(folder / looping.GATE_FILE, Original(supply, np.dtype(np.float32), gate).tensors())
            files[looping.LOOP_FILE] = native.as_json(looping.loop_metadata(config))
    stops = {"eos_token_id": model.defaults.stop_tokens} if model.defaults.stop_tokens else {}
    original = Original(supply, dtype, targets)
    write_shards(folder, original.shapes, original.tensors(), {"format": "pt"})
    write_files(folder, files | {"config.json": native.as_json(metadata | {"dtype": dtype.name, **stops})})


def _text_files(model: Model) -> dict[str, bytes]:
    """The tokenizer, the template and the default settings, as `transformers` reads them."""
    files, d = text.to_save(model.tokenizer, model.chat_format)[1], model.defaults
    if "tokenizer.json" in files:
        entries = json.loads(files.get("tokenizer_config.json", b"{}"))
        files["tokenizer_config.json"] = native.as_json(
            entries | {"tokenizer_class": "PreTrainedTokenizerFast"}
        )
    sampling = {
        "do_sample": True,
        "temperature": d.temperature,
        "top_k": d.top_k,
        "top_p": d.top_p,
        "min_p": d.min_p,
    }
    settings = {
        "eos_token_id": d.stop_tokens or None,
        **(sampling if d.temperature else {"do_sample": False}),
    }
    return files | {"generation_config.json": native.as_json(settings)}


FORMATS = {
    "safetensors": Format(_safetensors),
    "orbax": Format(_orbax),
    "hf": Format(_hf, is_original=True),
    "pth": Format(_pth, is_original=True, is_file=True),
    "onnx": Format(write_onnx, is_original=True, is_file=True),
    "stablehlo": Format(_stablehlo),
}
