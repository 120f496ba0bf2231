"""Writing safetensors a piece at a time, in shards if need be. The library takes all tensors at once."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from zoo.convert.containers.safetensors import DTYPES

SHARD_BYTES = 5 * 10**9
INDEX = "model.safetensors.index.json"
_ALIGNMENT = 64  # At which the CPU backend uses a mapped tensor where it lies.
_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def bytes_of(x: Any) -> int:
    return int(math.prod(x.shape) * x.dtype.itemsize)


def write_shards(
    folder: Path,
    shapes: Mapping[str, Any],
    pieces: Iterable[tuple[str, np.ndarray]],
    metadata: Mapping[str, str],
) -> None:
    """Each tensor's pieces come in order, and those of different tensors may alternate."""
    shards: list[list[str]] = []
    room = 0
    for name, x in shapes.items():
        if bytes_of(x) > room or not shards:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= bytes_of(x)
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    with ExitStack() as stack:
        headers, cursors = {}, dict[str, tuple[Any, int]]()
        for name, members in zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
            file = stack.enter_context((folder / name).open("wb"))
            headers[file], starts = _header({member: shapes[member] for member in members}, metadata)
            cursors |= {member: (file, start) for member, start in starts.items()}
        for name, piece in pieces:
            file, at = cursors[name]
            file.seek(at)
            cursors[name] = file, at + file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        for file, header in headers.items():  # Last, so that an unfinished file cannot be read.
            file.seek(0)
            file.write(header)
    if len(shards) > 1:
        files = {member: name for name, members in zip(names, shards, strict=True) for member in members}
        index = {"metadata": {"total_size": sum(map(bytes_of, shapes.values()))}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def _header(shapes: Mapping[str, Any], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The format allows no gaps, so the tensors that keep the alignment come first."""
    entries: dict[str, Any] = {}
    at = 0
    for name in sorted(shapes, key=lambda name: -math.gcd(bytes_of(shapes[name]), _ALIGNMENT)):
        x, end = shapes[name], at + bytes_of(shapes[name])
        entries[name], at = {"dtype": _NAMES[x.dtype], "shape": x.shape, "data_offsets": (at, end)}, end
    text = json.dumps({"__metadata__": metadata, **entries}).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    starts = {name: 8 + len(text) + entry["data_offsets"][0] for name, entry in entries.items()}
    return len(text).to_bytes(8, "little") + text, starts
