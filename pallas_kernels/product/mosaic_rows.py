"""Products of a few rows in Pallas Mosaic GPU, on the tensor cores.

They are bound by memory, so what counts is to have loads in flight on every multiprocessor. The
inputs are split over blocks if the outputs alone would give too few.
"""

import math
from collections.abc import Callable, Sequence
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
from pallas_kernels.mosaic import BLOCKS, TensorCores, launch, located, prefetch, share_out, store
from pallas_kernels.product.mosaic_codes import at_home
from pallas_kernels.product.mosaic_tiles import OUTPUTS, tiling_of

_SHARED_BYTES = 88 * 1024  # For the tiles in flight. An L4 has 99 KiB.


class Pipeline:
    """One product's steps. Its home names k layers, one for each of `x`'s `[k, rows, n]`."""

    def __init__(self, x: Array, home: Home, backend: Mosaic) -> None:
        tiling = tiling_of(home.stack, x.shape[1])
        assert tiling
        self.tiling, self.cores = tiling, TensorCores(home.stack.dtype, backend)
        self.parts, self.steps = home.stack.shape[1] // OUTPUTS, x.shape[2] // tiling.depth
        spare = -x.shape[1] % max(16, 2048 // tiling.depth)  # Before Hopper, a copy is a multiple of 4 KiB.
        self.rows = x.shape[1] + spare
        x = jnp.pad(tiling.arranged(x, home).astype(home.stack.dtype), ((0, 0), (0, spare), (0, 0)))
        self.inputs = x, at_home(home, backend)
        stage = math.prod(tiling.shape) * home.stack.values.dtype.itemsize + 2 * self.rows * tiling.depth
        self.stages = min(_SHARED_BYTES // stage, 6)

    def prefetch(self, matrix: Any, part: Array, start: Any, steps: int) -> None:
        for i in range(min(steps, self.stages)):
            corner = self.tiling.corner(matrix, part, jnp.int32(start + i))
            prefetch(
                matrix.values.at[*(pl.ds(at * n, n) for at, n in zip(corner, self.tiling.shape, strict=True))]
            )

    def sums(self, x: Any, matrix: Any, part: Array, start: Any, steps: int) -> Float[Array, "outputs rows"]:
        """Over some steps, for one part of the outputs. A step loads the next one's scales."""
        scales = partial(self.tiling.scales, self.cores, matrix, part)

        def step(i: Array, tile: Any, inputs: Any, carry: Any) -> Any:
            following = scales(start + jnp.minimum(i + 1, steps - 1))
            return self.tiling.add(self.cores, carry[0], tile, carry[1], inputs), following

        total: Array = self.cores.pipeline(
            step,
            (self.cores.full((OUTPUTS, self.rows), 0), scales(jnp.int32(start))),
            steps,
            self.stages,
            (
                matrix.values,
                plgpu.BlockSpec(self.tiling.shape, lambda i: self.tiling.corner(matrix, part, start + i)),
            ),
            (x, plgpu.BlockSpec((self.rows, self.tiling.depth), lambda i: (0, start + i))),
        )[0]
        return total


def rows_products(
    xs: Sequence[Float[Array, "k rows n"]], homes: Sequence[Home], backend: Mosaic
) -> list[Float[Array, "k rows m"]]:
    """`x @ matrix.T` in one launch, where each home names k layers. A negative one is skipped."""
    (count, length, _), lines = xs[0].shape, [Pipeline(*x, backend) for x in zip(xs, homes, strict=True)]
    blocks = sum(line.parts for line in lines)
    splits = max(
        s
        for s in range(1, 9)
        if not any(line.steps % s for line in lines) and count * blocks * (s - 1) < BLOCKS
    )

    def each_block(work: Callable[..., None], given: Any, outputs: Sequence[Any]) -> None:
        def job(line: Pipeline, inputs: Any, y: Any, part: Array) -> None:
            (x, matrix), each, steps = inputs, lax.axis_index("each"), line.steps // splits
            share = part, lax.axis_index("split") * steps, steps
            pl.when(matrix.values.layer[each] >= 0)(
                lambda: work(line, x.at[each], located(matrix, each), share, y)
            )

        share_out("block", [(x[0].parts, partial(job, *x)) for x in zip(lines, given, outputs, strict=True)])

    def some_outputs(line: Pipeline, x: Any, matrix: Any, share: Any, y: Any) -> None:
        mine = y.at[lax.axis_index("split"), lax.axis_index("each"), :, pl.ds(share[0] * OUTPUTS, OUTPUTS)]
        store(mine.T, plgpu.layout_cast(line.sums(x, matrix, *share), plgpu.Layout.WGMMA_TRANSPOSED))

    def rows_product(given: Any, outputs: Sequence[Any]) -> None:
        each_block(some_outputs, given, outputs)

    def ahead(given: Any) -> None:
        each_block(lambda line, _, matrix, share, y: line.prefetch(matrix, *share), given, lines)

    sums = launch(
        rows_product,
        [line.inputs for line in lines],
        [
            jax.ShapeDtypeStruct((splits, count, line.rows, line.parts * OUTPUTS), jnp.float32)
            for line in lines
        ],
        backend,
        ahead=ahead,
        tensor_cores=True,
        each=count,
        block=blocks,
        split=splits,
    )
    return [reduce(jnp.add, y)[:, :length] for y in sums]
