"""Examples packed into rows, and the order in which training meets them."""

import bisect
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zoo.errors import ZooError
from zoo.layers.packs import Batch
from zoo.model import Model
from zoo.training.examples import Example, examples_of
from zoo.training.records import records

_OPEN_ROWS = 1024  # Those with the most room. A bound keeps packing linear.


class Dropped(NamedTuple):
    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


@dataclass(frozen=True)
class Packs:
    """Rows of whole examples. The rows are fixed, and each epoch shuffles them."""

    rows: Sequence[Sequence[Example]]
    length: int
    dropped: Sequence[Dropped] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Packs({len(self)} rows of {self.length} tokens, {len(self.dropped)} records dropped)"

    def batch(self, numbers: Sequence[int] | np.ndarray) -> Batch:
        """Of these rows, with the axes of `numbers` first. A negative number gives a row of padding."""
        numbers = np.asarray(numbers)
        arrays: Any = [np.zeros((*numbers.shape, self.length), kind) for kind in (np.int32, bool, np.int32)]
        for index, number in np.ndenumerate(numbers):
            at = 0
            for i, (tokens, labelled) in enumerate(self.rows[number] if number >= 0 else (), 1):
                for out, values in zip(arrays, (tokens, labelled, i), strict=True):
                    out[index][at : at + len(tokens)] = values
                at += len(tokens)
        return Batch(*arrays)

    def order(self, start: int, count: int, seed: int = 0) -> np.ndarray:
        """The numbers of the rows from the place `start` in an endless run of epochs."""
        places = (divmod(place, len(self)) for place in range(start, start + count))
        return np.array([_shuffled(len(self), seed, epoch)[at] for epoch, at in places], int)

    def digest(self) -> str:
        total = hashlib.sha256()
        for number in range(len(self)):
            total.update(b"".join(x.tobytes() for x in self.batch([number])))
        return total.hexdigest()[:16]


@functools.lru_cache(2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng((seed, epoch)).permutation(count)


def read_packs(model: Model, data: Any, length: int = 512, *, packed: bool = True, seed: int = 0) -> Packs:
    """The examples of a file or a list of records. Unless `packed`, each has a row to itself."""
    found, dropped = read_examples(model, data, length)
    return Packs(
        pack([example for group in found for example in group], length, packed, seed), length, dropped
    )


def read_examples(
    model: Model, data: Any, length: int, name: str = "data set"
) -> tuple[list[list[Example]], list[Dropped]]:
    """In groups that must not be parted, since they share a conversation; and what could not serve."""
    groups, dropped = [], []
    for place, record in records(data):
        try:
            found = examples_of(model, record, length)
        except ZooError as error:
            dropped.append(Dropped(place, str(error)))
            continue
        groups += [[piece] for piece in found] if found[0].labelled.all() else [found]
    if not groups:
        why = f" All {len(dropped)} records were dropped, such as {dropped[0]}" if dropped else ""
        raise ZooError(f"The {name} is empty.{why}")
    return groups, dropped


def pack(examples: Sequence[Example], length: int, packed: bool, seed: int) -> list[list[Example]]:
    """In a random order, each goes to the fullest row that has room for it."""
    rows: list[list[Example]] = []
    spare: list[tuple[int, int]] = []  # The room in a row, and its number.
    for i in np.random.default_rng(seed).permutation(len(examples)):
        size = len(examples[i].tokens)
        at = bisect.bisect(spare, (size, -1))
        room, number = spare.pop(at) if at < len(spare) else (length, len(rows))
        if number == len(rows):
            rows.append([])
        rows[number].append(examples[i])
        if packed and room > size + 1:
            bisect.insort(spare, (room - size, number))
            del spare[:-_OPEN_ROWS]
    return rows
