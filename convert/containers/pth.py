"""Writing a file of tensors that `torch.load` reads, a tensor at a time and without torch."""

import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from zoo.convert.containers.tensor import row_major

_STORAGES = {"float32": "FloatStorage", "float16": "HalfStorage", "bfloat16": "BFloat16Storage"}


def write_pth(path: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """The names are sorted: the `rwkv` package finds RWKV-5's heads only after it has met a norm."""
    items = {}
    with zipfile.ZipFile(path, "w") as archive:
        for key, (name, x) in enumerate(tensors):
            with archive.open(f"archive/data/{key}", "w", force_zip64=True) as member:
                member.write(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)
            storage = _tuple(
                _value("storage"),
                _global("torch", _STORAGES[x.dtype.name]),
                *map(_value, (str(key), "cpu", x.size)),
            )
            no_hooks = _call("collections", "OrderedDict")
            view = map(_value, (0, x.shape, row_major(x.shape), False))
            items[name] = _call(
                "torch._utils", "_rebuild_tensor_v2", storage + pickle.BINPERSID, *view, no_hooks
            )
        content = (
            pickle.EMPTY_DICT
            + pickle.MARK
            + b"".join(_value(name) + items[name] for name in sorted(items))
            + pickle.SETITEMS
        )
        archive.writestr("archive/data.pkl", pickle.PROTO + b"\2" + content + pickle.STOP)
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")


def _value(x: object) -> bytes:
    """Its pickle, without the start and the end."""
    return pickle.dumps(x, protocol=2)[2:-1]


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _call(module: str, name: str, *arguments: bytes) -> bytes:
    return _global(module, name) + _tuple(*arguments) + pickle.REDUCE
