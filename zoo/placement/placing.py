"""Making params from a supply. A process reads only its own devices' slices, and holds few at once."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.placement.devices import is_host
from zoo.placement.layout import Layout
from zoo.weights import ByInput, Quantised
from zoo.weights.offloaded import Offloaded
from zoo.weights.supply import Index, Supply, computing_in, copy_into, parameters, stack_of, with_parameters

_MOST_STAGED = 2**29  # The bytes that wait on the host for an accelerator, unless one layer has more.


def placed(supply: Supply, dtype: np.dtype, layout: Layout, *, by_input: bool = False) -> Any:
    """With `by_input`, matrices with a sparse input are turned for the CPU kernel, if they suit it."""

    def parameter(path: str, node: Any) -> Any:
        stack, kept, read = stack_of(node), layout.kept(node), partial(supply.read, path)
        if by_input and kept is None and _turns(node):
            turned = ByInput(replace(node.values, shape=(*stack, *node.shape[:-3:-1])))
            reader = _Reader(path, turned, lambda i: _transposed(read(i).values), None, dtype, layout)
            return reader.layers(0, stack[0])
        reader = _Reader(path, node, read, supply.mapped and supply.mapped(path), dtype, layout)
        if kept is None:
            return reader.staged(stack[0]) if stack else reader.layers(0, None)
        return Offloaded(reader.staged(kept), reader.layers(kept, stack[0], "pinned_host"))

    specs = computing_in(dtype, supply.specs)
    return with_parameters(
        specs, [jax.block_until_ready(parameter(*item)) for item in parameters(specs).items()]
    )


class _Reader:
    """Of one parameter."""

    def __init__(
        self, path: str, node: Any, read: Callable[[Index], Any], mapped: Any, dtype: np.dtype, layout: Layout
    ) -> None:
        self.path, self.stack, self.read, self.layout = path, stack_of(node), read, layout
        specs, self.structure = jax.tree.flatten(node)
        self.shapes, self.dtypes = [spec.shape for spec in specs], [spec.dtype(dtype) for spec in specs]
        self.shardings, self.mapped = jax.tree.leaves(layout.shardings(node)), jax.tree.leaves(mapped)
        if [x.dtype for x in self.mapped] != self.dtypes:
            self.mapped = []

    def staged(self, count: int) -> Any:
        """Its first layers. An accelerator gets them a few at a time."""
        layer_bytes = sum(
            math.prod(s[1:]) * d.itemsize for s, d in zip(self.shapes, self.dtypes, strict=True)
        )
        step = max(_MOST_STAGED // layer_bytes, 1)
        if count <= step or is_host(self.layout.lead):
            return self.layers(0, count)
        whole = None
        for start in range(0, count, step):
            some = self.layers(start, min(start + step, count))
            if whole is None:
                whole = jax.tree.map(
                    lambda x: jnp.zeros_like(
                        x, shape=(count, *x.shape[1:]), device=x.sharding if x.committed else None
                    ),
                    some,
                )
            whole = jax.block_until_ready(_written(whole, some, start))
        return whole

    def layers(self, start: int, stop: int | None, memory: str | None = None) -> Any:
        """A parameter that is no stack has no `stop`."""
        shapes = self.shapes if stop is None else [(stop - start, *shape[1:]) for shape in self.shapes]
        regions = [
            {
                device: _ranges(index, shape)
                for device, index in sharding.addressable_devices_indices_map(shape).items()
            }
            for sharding, shape in zip(self.shardings, shapes, strict=True)
        ]
        if self.mapped:
            views = [x if stop is None else x[start:stop] for x in self.mapped]
            hosted = [{r: x[_slices(r)] for r in own.values()} for x, own in zip(views, regions, strict=True)]
        else:
            hosted = [
                {r: _aligned_empty(tuple(map(len, r)), dtype) for r in set(own.values())}
                for dtype, own in zip(self.dtypes, regions, strict=True)
            ]
            self._fill(hosted, start, shapes[0][: len(self.stack)])

        def array(shape: Index, sharding: Any, own: Any, buffers: Any) -> Any:
            if self.layout.mesh is None and memory is None:
                return jax.device_put(next(iter(buffers.values())), self.layout.device, may_alias=True)
            places = {
                d: jax.NamedSharding(jax.sharding.Mesh([d], ("x",)), jax.P(), memory_kind=memory) for d in own
            }
            shards = [jax.device_put(buffers[r], places[d], may_alias=True) for d, r in own.items()]
            return jax.make_array_from_single_device_arrays(
                shape, sharding.with_memory_kind(memory or "device"), shards
            )

        return jax.tree.unflatten(self.structure, map(array, shapes, self.shardings, regions, hosted))

    def _fill(self, hosted: list[dict[tuple[range, ...], np.ndarray]], start: int, stack: Index) -> None:
        for index in np.ndindex(stack):
            found = None
            for leaf, buffers in enumerate(hosted):
                for region, out in buffers.items():
                    if all(i in part for i, part in zip(index, region, strict=False)):
                        found = found or jax.tree.leaves(self.read(index and (start + index[0], *index[1:])))
                        at = tuple(i - part.start for i, part in zip(index, region, strict=False))
                        copy_into(out[at], found[leaf][_slices(region[len(index) :])], self.path)


@partial(jax.jit, donate_argnums=0)
def _written(whole: Any, some: Any, start: int) -> Any:
    return jax.tree.map(lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, start, 0), whole, some)


def _ranges(index: Any, shape: Index) -> tuple[range, ...]:
    return tuple(range(size)[part] for part, size in zip(index, shape, strict=True))


def _slices(region: tuple[range, ...]) -> tuple[slice, ...]:
    return tuple(slice(part.start, part.stop) for part in region)


def _turns(node: Any) -> bool:
    is_sparse = not isinstance(node, Quantised) and jax.tree.leaves(node)[0].sparse_input
    return is_sparse and not any(size % 64 for size in node.shape[-2:])


def _transposed(matrix: np.ndarray) -> np.ndarray:
    """In bands that stay in cache."""
    source = matrix.view(f"u{matrix.itemsize}")
    target = np.empty_like(source, shape=source.shape[::-1], order="C")
    for at in range(0, len(source), 64):
        target[:, at : at + 64] = source[at : at + 64].T
    return target.view(matrix.dtype)


def _aligned_empty(shape: Index, dtype: np.dtype) -> np.ndarray:
    """A buffer on a 64-byte boundary, which the CPU backend adopts without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
