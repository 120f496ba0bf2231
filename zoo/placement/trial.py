"""Trying a GPU kernel against plain JAX on synthetic inputs."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import Terms, attend, remix, wkv
from pallas_kernels.backends import Mosaic
from zoo.layers.experts import Experts, ExpertSizes, mix_experts
from zoo.layers.kernels import Forms, Kernels
from zoo.models import Config, Network, family_of
from zoo.models.family import Heads, Recurrence
from zoo.placement.compiler import jit
from zoo.placement.layout import Layout
from zoo.placement.placing import placed
from zoo.weights import BlockScaled, Dense, linears, stacked
from zoo.weights.inventing import invented

_LAYERS = 8  # Several in one program keep the time from being the launch's.


class Trial(NamedTuple):
    op: str
    """A field of `Forms`."""
    sizes: Any = None
    length: int = 1


class Work(NamedTuple):
    run: Callable[..., Any]
    """`(backend, *inputs)`"""
    inputs: tuple[Any, ...]
    tolerance: float = 1e-4
    """As a share of the largest result. It is wide where the two forms round to 16 bits apart."""


def speedup(trial: Trial, backend: Mosaic, device: jax.Device) -> float:
    """How much faster the kernel runs than plain JAX, or 0 if their results differ."""
    run, inputs, tolerance = work_of(trial)
    inputs = jax.device_put(inputs, device)
    plain, kernel = (jit(functools.partial(run, form)) for form in ("xla", backend))
    for got, expected in zip(
        *(jax.tree.leaves(jax.device_get(f(*inputs))) for f in (kernel, plain)), strict=True
    ):
        if not np.abs(got - expected).max() <= tolerance * np.abs(expected).max():
            return 0.0
    return best_seconds(plain, *inputs) / best_seconds(kernel, *inputs)


def work_of(trial: Trial) -> Work:
    makers: dict[str, Callable[[Any, int], Work]] = {
        "matmul": _product,
        "experts": _experts,
        "wkv": _recurrence,
        "attention": _attention,
        "streams": _streams,
        "layers": _fused_layers,
    }
    return makers[trial.op](trial.sizes, trial.length)


def _product(_: None, length: int) -> Work:
    """Mostly 1 and 16 rows of a stack that no cache holds. Small products try the other paths."""

    def run(backend: Any, x: jax.Array, wide: Dense, small: Dense, narrow: Dense) -> Any:
        def layer(i: jax.Array) -> Any:
            launches = (1, [wide]), (16, [wide]), (1, [small, narrow]), (40, [small, small])
            forms = Forms(matmul=backend)
            return [
                linears(*((forms.layer(w, i), x[n:][:rows]) for n, w in enumerate(ws)))
                for rows, ws in launches
            ]

        return lax.map(layer, jnp.arange(_LAYERS))

    wide, small = (Dense(_noise(_LAYERS, outputs, 2048, dtype=jnp.bfloat16)) for outputs in (4096, 128))
    narrow = BlockScaled(_noise(_LAYERS, 512, 2048, dtype=np.int8), _noise(_LAYERS, 512, 1), (1, 2048))
    return Work(run, (_noise(41, 2048), wide, small, narrow))


def _experts(sizes: None, length: int) -> Work:
    layer = ExpertSizes(16, 4, 1024, 64, 1.0, True)

    def run(backend: Any, stack: Experts, x: jax.Array) -> Any:
        real = jnp.arange(length)[None] != 2
        return lax.map(
            lambda i: mix_experts(stack, i, x, real, layer, None, Forms(experts=backend)), jnp.arange(2)
        )

    return Work(run, (_invented(stacked(2, Experts.specs(layer, 1024))), _noise(1, length, 1024)), 2e-2)


def _recurrence(sizes: Recurrence, length: int) -> Work:
    """One sequence; and a few tokens of as many as take the kernel's other layout."""

    def run(backend: Any, one: Any, many: Any) -> Any:
        layers = lax.scan(lambda s, _: wkv(one[0], s, backend=backend)[::-1], one[1], length=_LAYERS)
        return layers, wkv(*many, backend=backend)

    return Work(
        run, (trial_inputs(sizes, 1, length), trial_inputs(sizes, 1 + 64 // sizes.heads, min(length, 3)))
    )


def _attention(sizes: Heads, length: int) -> Work:
    """In a cache that is half full."""

    def run(backend: Any, queries: jax.Array, keys: jax.Array, values: jax.Array, last: jax.Array) -> Any:
        def layer(store: jax.Array) -> Any:
            return attend(queries, keys, values, store, last % 2, last, backend)

        return lax.map(layer, jnp.arange(_LAYERS))

    cache = _noise(_LAYERS, 1, sizes.key_heads, 2048, sizes.size, dtype=jnp.bfloat16)
    return Work(
        run,
        (
            _noise(1, length, sizes.heads, sizes.size),
            cache,
            -cache,
            1000 + np.arange(length, dtype=np.int32)[None],
        ),
        2e-2,
    )


def _streams(sizes: tuple[int, int], length: int) -> Work:
    def run(backend: Any, x: jax.Array, scores: jax.Array, writes: jax.Array) -> Any:
        def layer(x: jax.Array, scores: jax.Array) -> tuple[jax.Array, None]:
            return remix(x, scores, writes, x[:, 0], rounds=20, eps=1e-6, backend=backend), None

        return lax.scan(layer, x, scores)[0]

    count, width = sizes
    return Work(run, (_noise(length, count, width), _noise(_LAYERS, length, count**2), _noise(length, count)))


def _fused_layers(config: Config, length: int) -> Work:
    """A few tokens through a shallow model."""

    def run(backend: Any, params: Any) -> Any:
        network = Network(params, config, Kernels(Forms(layers=backend)))
        empty = network.init_state(jnp.zeros((1, 2), jnp.uint32))
        return lax.scan(
            lambda state, token: network.advance(token, state)[::-1], empty, jnp.arange(4)[:, None, None]
        )[1]

    return Work(run, (_invented(family_of(config).specs(config)),), 2e-2)


def _invented(specs: Any) -> Any:
    return placed(invented(specs, 0), np.dtype(jnp.bfloat16), Layout())


def _noise(*shape: int, dtype: Any = np.float32) -> Any:
    """Repeating with an odd period is as good here as drawing every value, and much quicker."""
    return np.resize(np.random.default_rng(shape).standard_normal(2**16 + 1).astype(dtype), shape)


def trial_inputs(recurrence: Recurrence, batch: int, length: int) -> tuple[Terms, Any]:
    """Terms and a state, scaled as a model's are."""
    heads, size, low_rank = recurrence
    rng = np.random.default_rng(0)
    r, g, k, v, key = rng.standard_normal((5, batch, length, heads, size), np.float32)
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    terms = Terms(r, -0.6 / (1 + np.exp(g)), k, v, *((-key, key / 2) if low_rank else ()))
    return terms, rng.standard_normal((batch, heads, size, size), np.float32)


def best_seconds(function: Callable[..., Any], *args: Any, repeats: int = 10) -> float:
    """The fastest of several runs, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return min(times[1:])
