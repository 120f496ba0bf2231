"""Weights that are read a matrix at a time, so that nothing needs them all at once."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from tqdm.auto import tqdm

from pallas_kernels.matrices import Dense, Quantised
from zoo.errors import ZooError
from zoo.pytree import dotted
from zoo.weights.applying import map_matrices
from zoo.weights.offloaded import Offloaded

Index = tuple[int, ...]


@dataclass(frozen=True)
class Supply:
    """A parameter is a stack of matrices, or any other array. Its arrays may be views of a file."""

    specs: Any
    read: Callable[[str, Index], Any]
    """`(path, index)`: one matrix of a stack, holding NumPy arrays; or with `()`, another parameter."""
    mapped: Callable[[str], Any] | None = None
    """`(path)`: a whole parameter, if it lies in a file just as memory should hold it."""

    @classmethod
    def of(cls, specs: Any, params: Any) -> Self:
        """From arrays, wherever they are."""
        held = parameters(params)

        def read(path: str, index: Index) -> Any:
            node = held[path]
            if isinstance(node, Offloaded):
                node, index = (
                    (node.values, index)
                    if index[0] < node.kept
                    else (node.hosted, (index[0] - node.kept, *index[1:]))
                )
            found = jax.tree.map(lambda x: _on_host(x, index), node)
            return found.plain() if isinstance(found, Dense) else found

        return cls(specs, read)


def parameters(tree: Any) -> dict[str, Any]:
    """By path and in order, with each matrix as one."""
    return {dotted(keys): x for keys, x in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, Dense))}


def with_parameters(tree: Any, found: list[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree, lambda x: isinstance(x, Dense)), found)


def stack_of(parameter: Any) -> Index:
    """The shape that `Supply.read` indexes."""
    return parameter.shape[:-2] if isinstance(parameter, Dense) else ()


def computing_in(dtype: np.dtype, tree: Any) -> Any:
    """`tree`, with `dtype` as the arithmetic of its quantised matrices."""
    return map_matrices(lambda x: replace(x, arithmetic=dtype.name) if isinstance(x, Quantised) else x, tree)


def shapes_of(specs: Any, dtype: np.dtype) -> Any:
    """Params that are only shapes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype(dtype)), computing_in(dtype, specs))


def copy_into(out: np.ndarray, values: np.ndarray, name: str) -> None:
    with np.errstate(over="ignore"):
        out[...] = values
    if out.dtype == np.float16 != values.dtype and np.isinf(out).any():
        raise ZooError(f"{name} has values too large for float16. Use bfloat16 or float32.")


def cast(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    if values.dtype == dtype:
        return values
    copy_into(out := np.empty(values.shape, dtype), values, name)
    return out


@contextmanager
def tracked(supply: Supply, doing: str) -> Iterator[Supply]:
    """`supply`, with a progress bar on a terminal."""
    nodes = parameters(supply.specs)
    total = sum(math.prod(node.shape) for node in nodes.values())
    with tqdm(desc=doing, total=total, unit="", unit_scale=True, disable=None, delay=2, leave=False) as bar:

        def read(path: str, index: Index) -> Any:
            bar.update(math.prod(nodes[path].shape[len(index) :]))
            return supply.read(path, index)

        yield replace(supply, read=read)


def _on_host(x: Any, index: Index) -> np.ndarray:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        raise ZooError(
            "These weights lie on several hosts. Convert the checkpoint with python -m zoo.convert."
        )
    if isinstance(x, np.ndarray) or not index:
        return np.asarray(np.asarray(x)[index])
    is_view = len(x.devices()) == 1 and next(iter(x.devices())).platform == "cpu"
    return np.asarray(x)[index] if is_view else np.asarray(_entry(x, index))  # JAX would keep a whole copy.


@jax.jit
def _entry(x: jax.Array, index: Index) -> Any:
    for i in index:
        x = jax.lax.dynamic_index_in_dim(x, i, keepdims=False)
    return jax.device_put(x, jax.memory.Space.Device)
