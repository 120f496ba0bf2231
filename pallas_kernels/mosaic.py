"""What the Pallas Mosaic GPU kernels share. They run from Ampere on, and need jax 0.11.2."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array

from pallas_kernels.backends import Mosaic
from pallas_kernels.home import Home, map_homes

ROWS, COLUMNS = 0, 1
BLOCKS = 128
"""About one for each multiprocessor."""


class Tiles:
    """A way to hold matrices in the registers of a block's 128 threads."""

    def __init__(self, layout: Any) -> None:
        self.layout = layout

    @classmethod
    def of(cls, lanes: int, vector: int) -> Self:
        """`lanes` threads share a row, `vector` columns at a time. It is 16 at most, or 128."""
        rows, columns = 32 // lanes, min(lanes, 32) * vector  # Of one warp.
        if lanes == 128:
            tiling = plgpu.Tiling(((1, 4 * columns), (columns,), (vector,)))
            return cls(plgpu.Layout.TILED(tiling, (-3,), (-2,), -1))
        tiling = plgpu.Tiling(((4 * rows, columns), (rows, columns), (vector,)))
        return cls(plgpu.Layout.TILED(tiling, (-5,), (-3, -2), -1))

    def load(self, ref: Any, along: int | None = None) -> Array:
        """A matrix, or a vector that runs `along` its rows or its columns."""
        return plgpu.load(ref, layout=self._layout_of(along), optimized=False)

    def spread(self, vector: Array, along: int, shape: tuple[int, ...]) -> Array:
        tile: Array = plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (along,)), self.layout)
        return tile

    def full(self, shape: tuple[int, ...], value: float, along: int | None = None) -> Array:
        filled: Array = plgpu.layout_cast(jnp.full(shape, value, jnp.float32), self._layout_of(along))
        return filled

    def numbered(self, shape: tuple[int, ...], along: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, along, layout=self.layout)

    def times(self, matrix: Array, x: Array) -> Array:
        """`matrix @ x`, with `x` rounded to bfloat16."""
        x = x.astype(jnp.bfloat16).astype(jnp.float32)
        return (matrix.astype(jnp.float32) * self.spread(x, COLUMNS, matrix.shape)).sum(COLUMNS)

    def _layout_of(self, along: int | None) -> Any:
        return self.layout if along is None else self.layout.reduce(1 - along)


class TensorCores(Tiles):
    """Products of 16-bit matrices in shared memory. Their sums are held in these tiles."""

    def __init__(self, dtype: Any, backend: Mosaic) -> None:
        super().__init__(plgpu.Layout.MMA_ACC(dtype))
        self._dtype, self._backend = dtype, backend

    def left(self, ref: Any, *, transposed: bool = False, aligned: bool = True) -> Array:
        """A left factor. Unless it is `aligned`, 16 bits wide and in shared memory, threads load it apart."""
        if transposed and self._backend == "interpret":
            return jnp.transpose(ref[...])
        layout = plgpu.Layout.MMA_LHS(self._dtype)
        return plgpu.load(ref.T if transposed else ref, layout=layout, optimized=aligned)

    def factor(self, values: Array) -> Array:
        return values.astype(self._dtype)

    def rights(self, ref: Any, count: int) -> list[Array]:
        """The transpose of `ref`, as the right factors of `count` products that share its depth."""
        whole, depth = self._right(ref, transposed=True), ref.shape[1] // count
        return [whole[i * depth : (i + 1) * depth] for i in range(count)]

    def pipeline(
        self, step: Callable[..., Any], carry: Any, steps: Any, stages: int, *sources: tuple[Any, Any]
    ) -> Any:
        """Loop over `step(i, *tiles, carry)`, while later tiles of each `(matrix, spec)` are on their way."""

        def fence(_: Any) -> None:
            """From Hopper on, copies run apart from the threads, and must be ordered after their reads."""
            if mgpu.utils.get_arch().major >= 9:
                mgpu.commit_shared()

        def fenced(at: tuple[Array], *rest: Any) -> Any:
            carry = step(at[0], *rest)
            (plgpu.commit_smem if self._backend == "interpret" else plgpu.inline_mgpu()(fence))()
            return carry

        matrices, specs = zip(*sources, strict=True)
        return plgpu.emit_pipeline(
            fenced, grid=(steps,), in_specs=specs, max_concurrent_steps=stages, init_carry=carry
        )(*matrices)

    def add_product(self, total: Array, left: Array, right: Any, transposed: bool = False) -> Array:
        return self.mma(total, left, self._right(right, transposed))

    def mma(self, total: Array, left: Array, right: Array) -> Array:
        if self._backend == "interpret":  # It has no tensor cores.
            return total + jnp.dot(left, right, preferred_element_type=jnp.float32)
        return plgpu.mma(total, left, right)

    def _right(self, ref: Any, transposed: bool) -> Array:
        if self._backend == "interpret":
            return jnp.transpose(ref[...], (1, 0) if transposed else (0, 1))
        return plgpu.load(ref.T if transposed else ref, layout=plgpu.Layout.MMA_RHS(self._dtype))


def store(ref: Any, value: Array) -> None:
    """`ref[...] = value`, which newer jaxes refuse unless each warp writes whole sectors."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def located(tree: Any, each: Any = 0) -> Any:
    """Inside a kernel, `tree` with a reference to its layer for each `Home`, which may name several."""

    def layer(home: Any) -> Any:
        number = home.layer[each if home.layer.shape[0] > 1 else 0]
        return home.stack.at[jnp.clip(number, 0, home.stack.shape[0] - 1)]

    return map_homes(layer, tree)


def prefetch(ref: Any) -> None:
    """Start to bring a matrix into the L2 cache."""
    width = math.gcd(ref.shape[1], 256)
    for start in range(0, ref.shape[1], width):
        plgpu.async_prefetch(ref.at[:, pl.ds(start, width)])


def _forget_early_reads(_: Any) -> None:
    """A layer's number may have been read before it was written, and would still be in the L1 cache."""
    llvm.inline_asm(ir.Type.parse("!llvm.void"), [], "fence.acquire.gpu;", "", has_side_effects=True)


def share_out(axis: str, jobs: Sequence[tuple[int, Callable[[Array], None]]]) -> None:
    """Give each `(count, job)` its count of the blocks along `axis`. A job takes a number below that."""
    block, first = lax.axis_index(axis), 0
    for count, job in jobs:
        pl.when((first <= block) & (block < first + count))(partial(job, block - first))
        first += count


def launch(
    body: Callable[..., None],
    inputs: Any,
    outputs: Any,
    backend: Mosaic,
    *,
    ahead: Callable[[Any], None] | None = None,
    barriers: bool = False,
    tensor_cores: bool = False,
    **grid: int,
) -> Any:
    """Run `body(inputs, outputs)` on references, in each block of the grid; return the outputs.

    An output is a shape, or an array to update in place. A kernel whose threads share memory needs
    `barriers`. `ahead(inputs)` may run before earlier kernels have written the inputs, so all that it
    can do is prefetch.
    """

    # Only `TensorCores` needs Mosaic to infer layouts, which is slow and gives up on long kernels.
    semantics = plgpu.LoweringSemantics

    def run(held: Any) -> None:
        def block(given: Any) -> None:
            if backend == "overlapped":
                if ahead:
                    ahead(given)
                plgpu.griddepcontrol_wait()
                if ahead:
                    plgpu.inline_mgpu()(_forget_early_reads)()
                plgpu.griddepcontrol_launch_dependents()  # Only now, so that at most two kernels overlap.
            body(given, held)

        plgpu.kernel(
            block,
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            kernel_name=body.__name__,
            compiler_params=plgpu.CompilerParams(
                unsafe_no_auto_barriers=not (barriers or tensor_cores),
                reduction_scratch_bytes=8192,
                lowering_semantics=semantics.Warpgroup if tensor_cores else semantics.Lane,
            ),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if backend == "interpret" else None,
        )(inputs)

    def array(x: Any) -> Any:
        return lax.empty(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x

    # A kernel writes to its operands. Without barriers, XLA may fuse it with a slice before or after
    # it, and then points it at unaligned inputs, or looks for its results in another buffer.
    inputs = map_homes(lambda home: Home(home.stack, jnp.ravel(home.layer).astype(jnp.int32)), inputs)
    inputs, outputs = lax.optimization_barrier((inputs, jax.tree.map(array, outputs)))
    results = pl.run_state(run)(outputs)  # Unlike `jax.new_ref`, this works inside a `custom_jvp`.
    return lax.optimization_barrier(results)
