"""A tensor that is still in its file."""

import math
import mmap
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from zoo.errors import explained

_ZIP_HEADER = struct.Struct("<4s22xHH")


class Storage(NamedTuple):
    """A run of bytes in a file."""

    start: int
    size: int
    zipped: bool = False
    """Whether `start` is that of a zip record's header, which the bytes follow."""


class Tensor(NamedTuple):
    """Where a tensor's values are. Offset and strides count elements, as in torch."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    offset: int = 0
    storage: Storage = Storage(0, 0)
    path: Path | None = None
    """Set once the file is on this machine."""
    compute: Callable[[], np.ndarray] | None = None
    """Gives its storage, if no file holds that as it is. It may be in a wider dtype."""

    @classmethod
    def computed(cls, name: str, dtype: np.dtype, shape: tuple[int, ...], compute: Any) -> Self:
        return cls(name, dtype, shape, row_major(shape), compute=compute)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def fits(self) -> bool:
        """Whether it lies inside its storage, and is no larger than that."""
        numbers = (*self.shape, *self.strides, self.offset)
        if len(self.shape) != len(self.strides) or not all(type(n) is int and n >= 0 for n in numbers):
            return False
        last = self.offset + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return self.size == 0 or max(last + 1, self.size) * self.dtype.itemsize <= self.storage.size

    def transposed(self) -> "Tensor":
        """With the last two axes swapped."""
        shape, strides = ((*x[:-2], *x[-2:][::-1]) for x in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def row(self, i: int) -> "Tensor":
        return self._replace(
            shape=self.shape[1:], strides=self.strides[1:], offset=self.offset + i * self.strides[0]
        )

    def view(self) -> np.ndarray:
        """The values, over a memory map that lasts as long as the array does."""
        if self.compute:
            flat = self.compute().reshape(-1)
            steps = [n * flat.itemsize for n in self.strides]
            return np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, steps, writeable=False)
        assert self.path is not None
        with explained(
            f"Cannot read {self.name} from {self.path}", OSError, ValueError, TypeError, struct.error
        ):
            with self.path.open("rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            start, width = self.storage.start, self.dtype.itemsize
            if self.storage.zipped:
                magic, *lengths = _ZIP_HEADER.unpack_from(data, start)
                if magic != b"PK\x03\x04":
                    raise ValueError("the file is damaged")
                start += _ZIP_HEADER.size + sum(lengths)
            return np.ndarray(
                self.shape, self.dtype, data, start + self.offset * width, [n * width for n in self.strides]
            )


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
