"""Products of a few rows in Pallas Mosaic GPU, on the tensor cores.

They are bound by memory, so what counts is to have loads in flight on every multiprocessor. The
inputs are split over blocks if the outputs alone would give too few.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home
from pallas_kernels.matrices import Dense
from pallas_kernels.mosaic import BLOCKS, TensorCores, launch, located, prefetch, share_out, store

_OUTPUTS, _DEPTH, _STAGES = 64, 128, 4  # The size of a block's tile, and how many it has in flight.


def suits(matrix: Dense) -> bool:
    outputs, inputs = matrix.shape[-2:]
    return matrix.values.dtype == jnp.bfloat16 and outputs % _OUTPUTS == 0 and inputs % 64 == 0


def rows_products(
    xs: Sequence[Float[Array, "k rows n"]], matrices: Sequence[Home], backend: Mosaic
) -> list[Float[Array, "k rows m"]]:
    """`x @ matrix.T` in one launch, where each home names k layers. A negative one is skipped."""
    (count, length, _), dtype = xs[0].shape, matrices[0].stack.dtype
    shapes = [home.stack.shape[1:] for home in matrices]
    # The stages must fit an L4's 99 KiB of shared memory, and before Hopper a copy is a multiple of 4 KiB.
    depth = _DEPTH if length <= 32 and not any(n % _DEPTH for _, n in shapes) else 64
    rows, parts = length + -length % max(16, 2048 // depth), [m // _OUTPUTS for m, _ in shapes]
    splits = max(
        s
        for s in range(1, 9)
        if not any(n % (s * depth) for _, n in shapes) and count * sum(parts) * (s - 1) < BLOCKS
    )
    cores = TensorCores(dtype, backend)

    def each_block(work: Any, given: Any, outputs: Sequence[Any]) -> None:
        def job(x: Any, home: Any, y: Any, part: Array) -> None:
            each, split = lax.axis_index("each"), lax.axis_index("split")
            mine, share = pl.ds(part * _OUTPUTS, _OUTPUTS), x.shape[-1] // splits
            pl.when(home.layer[each] >= 0)(
                lambda: work(
                    x.at[each], located(home, each).at[mine], y, (split, each), mine, split * share, share
                )
            )

        share_out("block", [(n, partial(job, *x)) for n, *x in zip(parts, *given, outputs, strict=True)])

    def first_tiles(x: Any, matrix: Any, y: Any, at: Any, mine: Any, start: Array, share: int) -> None:
        prefetch(matrix.at[:, pl.ds(start, min(share, _STAGES * _DEPTH))])

    def step(_: Any, weights: Any, values: Any, total: Array) -> Array:
        return cores.add_product(total, cores.left(weights), values, transposed=True)

    def some_outputs(x: Any, matrix: Any, y: Any, at: Any, mine: Any, start: Array, share: int) -> None:
        specs = (plgpu.BlockSpec((n, depth), lambda i: (0, start // depth + i)) for n in (_OUTPUTS, rows))
        nothing = cores.full((_OUTPUTS, rows), 0)
        total = cores.pipeline(step, nothing, share // depth, _STAGES, *zip((matrix, x), specs, strict=True))
        store(y.at[*at, :, mine].T, plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED))

    def rows_product(given: Any, outputs: Sequence[Any]) -> None:
        each_block(some_outputs, given, outputs)

    padded = [jnp.pad(x.astype(dtype), ((0, 0), (0, rows - length), (0, 0))) for x in xs]
    sums = launch(
        rows_product,
        (padded, matrices),
        [jax.ShapeDtypeStruct((splits, count, rows, m), jnp.float32) for m, _ in shapes],
        backend,
        ahead=lambda given: each_block(first_tiles, given, matrices),
        tensor_cores=True,
        each=count,
        block=sum(parts),
        split=splits,
    )
    return [reduce(jnp.add, y)[:, :length] for y in sums]
