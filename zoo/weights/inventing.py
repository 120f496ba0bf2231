"""Random weights. A value depends on the seed and its place, and not on the order of reading."""

import functools
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from zoo.weights.specs import Spec
from zoo.weights.supply import Index, Supply, parameters

_PIECE = 2**18  # About this many values share a stream of random numbers.


def invented(specs: Any, seed: int) -> Supply:
    nodes = parameters(specs)
    arrays: dict[str, Spec] = {path: jax.tree.leaves(node)[0] for path, node in nodes.items()}
    counts = {path: 1 + math.prod(spec.shape) // _PIECE for path, spec in arrays.items()}
    first_stream = dict(zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False))

    @functools.cache
    def edges(path: str) -> np.ndarray:
        size, longer = divmod(math.prod(arrays[path].shape), counts[path])
        places = np.arange(counts[path] + 1)
        return places * size + np.minimum(places, longer)

    @functools.lru_cache(2)
    def piece(path: str, i: int) -> Any:
        spec, stream = arrays[path], np.random.SeedSequence(seed, spawn_key=(first_stream[path] + i,))
        drawn = np.random.default_rng(stream).random(edges(path)[i + 1] - edges(path)[i], np.float32)
        return spec.low + (spec.high - spec.low) * drawn

    def read(path: str, index: Index) -> Any:
        shape, at = arrays[path].shape, edges(path)
        out = np.empty(math.prod(shape[len(index) :]), np.float32)
        start = int(np.ravel_multi_index(index, shape[: len(index)])) * out.size

        def copy(i: int) -> None:
            low, high = max(at[i], start), min(at[i + 1], start + out.size)
            out[low - start : high - start] = piece(path, i)[low - at[i] : high - at[i]]

        with ThreadPoolExecutor() as pool:
            list(
                pool.map(copy, range(at.searchsorted(start, "right") - 1, at.searchsorted(start + out.size)))
            )
        return jax.tree.map(lambda _: out.reshape(shape[len(index) :]), nodes[path])

    return Supply(specs, read)
