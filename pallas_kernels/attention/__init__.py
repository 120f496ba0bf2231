"""Grouped-query attention over a cache, in memory that does not grow with the square of the length."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from pallas_kernels.attention import cudnn
from pallas_kernels.attention.plain import attend_by_blocks, attend_reference
from pallas_kernels.backends import Backend, is_mosaic
from pallas_kernels.blocks import in_blocks
from pallas_kernels.rules import on_cpu, standing_in

_QUERIES, _FEW_QUERIES = 256, 128


def _plain(queries: Array, *rest: Array) -> Array:
    """A GPU waits for the host at each turn of a loop whose length is data, so it decodes without one."""
    far = attend_reference if queries.shape[2] <= _FEW_QUERIES else partial(attend_by_blocks, size=4096)
    return on_cpu(partial(attend_by_blocks, size=256), far)(queries, *rest)


def _cudnn(queries: Array, keys: Array, *rest: Array) -> Array:
    return (cudnn.attend_cudnn if cudnn.suits(queries, keys) else _plain)(queries, keys, *rest)


def _kernel(*arguments: Array) -> Array:
    from pallas_kernels.attention.numba_cpu import attend_numba

    return attend_numba(*arguments)


@partial(jax.jit, static_argnames="backend")
def attend(
    queries: Float[Array, "b t heads k"],
    keys: Float[Array, "stores b h capacity k"],
    values: Float[Array, "stores b h capacity k"],
    store: ArrayLike,
    first: Int[Array, "b t"],
    last: Int[Array, "b t"],
    backend: Backend = "xla",
) -> Float[Array, "b t heads k"]:
    """Each query reads entries `first` to `last` of one store; if there are none, it gives zeros.

    The other entries must be finite too. `"numba"` is the CPU kernel,
    for 16-bit caches with heads of size 64, 128, 192 or 256.
    """
    size = queries.shape[-1]
    store, scaled = jnp.asarray(store, jnp.int32), queries * size**-0.5
    suits = backend == "numba" and keys.dtype.itemsize == 2 and size in (64, 128, 192, 256)
    fast: Callable[..., Array] = (
        on_cpu(_kernel, _plain) if suits else _cudnn if backend == "cudnn" else _plain
    )
    if is_mosaic(backend):
        from pallas_kernels.attention import mosaic_gpu

        if mosaic_gpu.suits(keys):
            fast = partial(mosaic_gpu.attend_mosaic, backend=backend)
    form = standing_in(fast, attend_reference)

    def some(queries: Array, *bounds: Array) -> Array:
        """The queries of the heads that share a key head become rows of one product."""
        q = queries.reshape(*queries.shape[:2], keys.shape[2], -1, size).swapaxes(1, 2)
        spans = (bound.repeat(q.shape[3], 1) for bound in bounds)
        y = form(q.reshape(*q.shape[:2], -1, size), keys, values, store, *spans)
        return y.reshape(q.shape).swapaxes(1, 2).reshape(queries.shape)

    return in_blocks(some, _QUERIES, scaled, first, last)
