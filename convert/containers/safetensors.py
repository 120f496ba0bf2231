"""safetensors files. The header is read here, so that a remote file can be sized without its values."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from zoo.convert.containers.tensor import Storage, Tensor, row_major

_LONGEST_HEADER = 100_000_000  # The format's own limit.
DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "BOOL": np.bool_,
    **{
        f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)[kind == "F" :]
    },
}


def read_safetensors(file: IO[bytes]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the file's metadata."""
    length = int.from_bytes(file.read(8), "little")
    if length > _LONGEST_HEADER:
        raise ValueError("its header is over 100 MB")
    header = json.loads(file.read(length))
    metadata, end_of_file, tensors = header.pop("__metadata__", None) or {}, file.seek(0, 2), {}
    for name, entry in header.items():
        start, end = (8 + length + at for at in entry["data_offsets"])
        if not 8 + length <= start <= end <= end_of_file:
            raise EOFError(f"it ends before {name} does")
        shape, dtype = tuple(map(int, entry["shape"])), np.dtype(DTYPES[entry["dtype"]])
        tensors[name] = Tensor(name, dtype, shape, row_major(shape), 0, Storage(start, end - start))
    return tensors, dict(metadata)


def write_safetensors(arrays: Mapping[str, Any], path: Path, metadata: dict[str, str]) -> None:
    path.touch()
    mode = path.stat().st_mode  # The library makes files that only their owner can read.
    save_file({name: np.ascontiguousarray(x) for name, x in arrays.items()}, path, metadata)
    path.chmod(mode)
