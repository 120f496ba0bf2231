"""RWKV-7's layers for one token of one sequence, in five launches each on a GPU.

The maths is that of `v7` and `mixing`, whose functions the kernels run on single vectors.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from pallas_kernels import Home
from pallas_kernels.backends import Mosaic
from pallas_kernels.product import mosaic, mosaic_row
from pallas_kernels.product.mosaic_row import Product, row_products
from pallas_kernels.recurrence import mosaic_head
from zoo.layers.norms import LayerNorm, layer_norm
from zoo.layers.steering import Ablation, Hooks
from zoo.layers.timeline import Timeline
from zoo.models.rwkv import v7
from zoo.models.rwkv.config import RWKVConfig
from zoo.models.rwkv.mixing import Shifted, squared_relu
from zoo.weights import Dense
from zoo.weights.adapted import adapted_in

Vector = Float[Array, " d"]


def suits(c: RWKVConfig) -> bool:
    ranks = c.decay_rank, c.rate_rank, c.value_rank, c.gate_rank
    wide = mosaic_row.fits(c.ffn_width, c.width) and mosaic_row.fits(c.width, c.ffn_width)
    return c.version == "7" and c.head_size == 64 and wide and mosaic_head.suits(c.head_size, ranks)


def serves(blocks: Any) -> bool:
    """Whether the kernels can read these params, which a caller may have cast, quantised or offloaded."""
    t, c = blocks.time, blocks.channel
    wide = (
        t.receptance,
        t.key,
        t.value,
        t.output,
        c.key,
        *(path.down for _, path, _ in v7.thin_paths(t)),
    )
    return (
        not adapted_in(blocks)
        and all(map(mosaic_row.suits, wide))
        and mosaic.suits(1, c.value)
        and t.mix.dtype == jnp.float32
    )


def run_layers(
    blocks: Any, x: Float[Array, "1 1 d"], memory: Any, timeline: Timeline, hooks: Hooks, backend: Mosaic
) -> tuple[Float[Array, "1 1 d"], Any, Hooks]:
    """The layers are unrolled, so that nothing runs between the kernels."""
    real = jnp.ones((), bool) if timeline.mask is None else timeline.mask[0, 0]
    states, shifts = memory.wkv, (memory.time_shift[:, 0], memory.channel_shift[:, 0])
    blocks = replace(blocks, time=replace(blocks.time, bonus=blocks.time.bonus.reshape(len(states), -1)))
    first_value, inputs = None, []
    for layer in range(len(states)):
        between, after, states, first_value = _layer(
            blocks, layer, x[0, 0], shifts, states, first_value, real, hooks.steering.outputs, backend
        )
        inputs.append((x[0, 0], between))
        x, hooks = hooks.after(layer, after[None, None])

    # Many blocks read a shift, so none can write it. They are normalised again here, all at once.
    time, channel = (
        jnp.where(real, layer_norm(norm, jnp.stack(new)), old)[:, None]
        for norm, new, old in zip(
            (blocks.time_norm, blocks.channel_norm), zip(*inputs, strict=True), shifts, strict=True
        )
    )
    return x, memory._replace(time_shift=time, wkv=states, channel_shift=channel), hooks


@partial(jax.jit, static_argnames="backend")
def _layer(
    blocks: Any,
    layer: int,
    x: Vector,
    shifts: tuple[Array, Array],
    states: Array,
    first_value: Vector | None,
    real: Array,
    ablation: Ablation | None,
    backend: Mosaic,
) -> tuple[Vector, Vector, Array, Vector]:
    """The stream between the two mixes and after them, the states, and the first layer's value."""
    p, (time_shift, channel_shift) = jax.tree.map(
        lambda stack: Home(stack, layer), (blocks, shifts), is_leaf=lambda x: isinstance(x, Dense)
    )
    t, c = p.time, p.channel

    def products(*each: Product) -> list[Vector]:
        return [y[0] for y in row_products(each, backend)]

    def added(x: Vector, matrix: Home, y: Vector) -> Vector:
        if ablation is None and mosaic_row.suits(matrix.stack):
            return products(Product(matrix, y, Partial(jnp.add, x)))[0]
        y = mosaic.products([y[None, None]], [matrix], backend)[0].ravel()
        return x + (ablation.apply(y) if ablation else y)

    def mixed(name: str) -> Partial:
        return Partial(partial(_mixed, v7.MIXES.index(name)), p.time_norm, x, time_shift, t.mix)

    thin = v7.thin_paths(t)
    *lows, r, k, v = products(
        *(Product(path.down, mixed(name), Partial(between)) for name, path, between in thin),
        *(Product(w, mixed(name)) for name, w in zip("rkv", (t.receptance, t.key, t.value), strict=True)),
    )
    first_value = v if first_value is None else first_value
    y, states = mosaic_head.head_step(
        Partial(_per_head, v7.HeadVectors.of(t), r, k, v, first_value),
        [
            (Home(path.up.values, layer), low)
            for (_, path, _), low in zip(v7.thin_paths(blocks.time), lows, strict=True)
        ],
        Home(states, layer),
        real,
        backend,
    )
    between = added(x, t.output, y[0])
    z = Partial(partial(_mixed, 0), p.channel_norm, between, channel_shift, c.mix)
    (wide,) = products(Product(c.key, z, Partial(squared_relu)))
    return between, added(between, c.value, wide), states, first_value


def _per_head(
    p: v7.HeadVectors, r: Vector, k: Vector, v: Vector, first: Vector, thin: list[Vector], wkv: Any
) -> Vector:
    return v7.per_head(p, (r, k, v, first, *thin), wkv)


def _mixed(which: int, norm: LayerNorm, x: Vector, before: Vector, shares: list[Vector]) -> Vector:
    return Shifted(layer_norm(norm, x), before).mix(shares[which])
