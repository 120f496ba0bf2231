"""Files of directions: raw float32, `.npy`, and safetensors or GGUF with a `direction.N` for each layer."""

import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoo.atomic import replacing
from zoo.convert.containers import refuse_stand_in, write_safetensors
from zoo.convert.sources import Source, local_path
from zoo.convert.sources.place import Folder
from zoo.errors import ZooError, explained
from zoo.models import Config

_LARGEST_FILE = 2**30
_HOOK = "residual_stream_post_layer"
_CONTAINERS = (".npy", ".safetensors", ".gguf")


class Directions(NamedTuple):
    values: np.ndarray
    """Flat from a raw file, and `[layers, k, width]` from one that names layers."""
    is_raw: bool = False
    names_layers: bool = False
    mode: str | None = None
    """`"project"` or `"add"`, if the file says."""
    scale: float = 1.0


def read_directions(source: Source, config: Config) -> Directions:
    path = local_path(source)
    with explained(f"Cannot read {path}", OSError):
        with path.open("rb") as file:
            start, size = file.read(256), file.seek(0, 2)
        if not 0 < size <= _LARGEST_FILE:
            raise ZooError(
                f"{path} has {size} bytes. One direction has {4 * config.width}, and the limit is 1 GiB."
            )
        refuse_stand_in(start, str(path))
        if start.startswith(b"\x93NUMPY"):
            with explained(f"{path} is not an array of numbers", ValueError, EOFError):
                return Directions(np.array(np.load(path, mmap_mode="r")))
        if start.startswith(b"GGUF"):
            return _control_vector(path, config)
        if start[8:9] == b"{" and int.from_bytes(start[:8], "little") < size:
            tensors = Folder(path.parent).container(path.name).tensors
            return Directions(
                _by_layer({name: x.view() for name, x in tensors.items()}, path, config), names_layers=True
            )
        if path.suffix in _CONTAINERS or start.startswith(b"PK\x03\x04"):
            raise ZooError(f"{path} is not raw float32, nor a whole {', '.join(_CONTAINERS)} file.")
        if size % (4 * config.width):
            raise ZooError(
                f"{path} has {size} bytes, which is no multiple of the {4 * config.width} in a float32 "
                f"direction of width {config.width}."
            )
        values = np.fromfile(path, "<f4")
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    if set(start) <= set(string.printable.encode()) or (largest and not 1e-6 < largest < 1e9):
        raise ZooError(
            f"{path} looks like text, float64 or float16. A raw file must be float32; .npy may be any."
        )
    return Directions(values, is_raw=True)


def check_writable(target: Source) -> Path:
    path = local_path(target)
    if path.suffix in (".gguf", ".npz", ".pt", ".pth", ".json", ".csv", ".txt"):
        raise ZooError(
            f"Directions are written as .npy, .safetensors or raw float32, and not as {path.suffix}."
        )
    if path.exists():
        raise ZooError(f"{path} already exists. Remove it, or choose another name.")
    return path


def write_directions(directions: np.ndarray, target: Source) -> None:
    """Write `[layers, k, width]` or `[k, width]`, in the format that the suffix names, or else raw."""
    path = check_writable(target)
    with replacing(path) as scratch:
        if path.suffix == ".safetensors":
            write_safetensors(
                {f"direction.{i}": x for i, x in enumerate(directions)}, scratch, {"format": "np"}
            )
        elif path.suffix == ".npy":
            with scratch.open("wb") as file:
                np.save(file, directions)
        else:
            directions.astype("<f4").tofile(scratch)


def _control_vector(path: Path, config: Config) -> Directions:
    import gguf

    with explained(f"{path} is truncated or damaged", Exception):  # The package raises nearly anything.
        reader = gguf.GGUFReader(path)
        keys = ("general.architecture", "glp.mode", "glp.hook_point", "glp.alpha_default")
        kind, mode, hook, scale = (
            reader.fields[key].contents() if key in reader.fields else None for key in keys
        )
        scale = 1.0 if scale is None else float(scale)
    if kind != "controlvector":
        raise ZooError(f"{path} is not a control vector: its architecture is {kind!r}.")
    if mode not in (None, "add", "project") or hook not in (None, _HOOK):
        raise ZooError(
            f"{path} has the mode {mode!r} at {hook!r}. Only 'add' and 'project' at {_HOOK!r} exist here."
        )
    values = _by_layer({x.name: x.data for x in reader.tensors}, path, config)
    return Directions(values, names_layers=True, mode=mode, scale=scale)


def _by_layer(tensors: Mapping[str, np.ndarray], path: Path, config: Config) -> np.ndarray:
    """Layers that are absent, or have fewer directions than others, get zeros."""
    rows = {}
    for name, x in tensors.items():
        number = re.fullmatch(r"direction\.(0|[1-9]\d{0,8})", name)
        if not number or int(number[1]) >= config.layers:
            raise ZooError(
                f"{path} has the tensor {name}, where direction.0 to direction.{config.layers - 1} fit."
            )
        if (
            x.ndim not in (1, 2)
            or x.shape[-1] != config.width
            or x.size > config.width**2
            or x.dtype.kind in "iub"
        ):
            raise ZooError(
                f"{name} in {path} is {x.dtype}{list(x.shape)}, where floats [{config.width}] or "
                f"[K, {config.width}] fit."
            )
        rows[int(number[1])] = x.reshape(-1, config.width)
    values = np.zeros((config.layers, max(map(len, rows.values()), default=1), config.width), np.float32)
    for layer, x in rows.items():
        values[layer, : len(x)] = x
    return values
