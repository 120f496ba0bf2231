"""Trying a GPU kernel against plain JAX on synthetic inputs."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import Home, Terms, attend, matmul, remix, wkv
from pallas_kernels.backends import Mosaic
from zoo.layers.kernels import Forms, Kernels
from zoo.models import Config, Network, family_of
from zoo.models.family import Heads, Recurrence
from zoo.placement.compiler import jit
from zoo.placement.layout import Layout
from zoo.placement.placing import placed
from zoo.weights import BlockScaled, Dense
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
        "wkv": _recurrence,
        "attention": _attention,
        "streams": _streams,
        "layers": _fused_layers,
    }
    return makers[trial.op](trial.sizes, trial.length)


def _product(_: None, length: int) -> Work:
    """On 1 and 16 rows of a stack of matrices that no cache holds, and on 1 in int8."""

    def run(backend: Any, x: jax.Array, wide: Dense, narrow: Dense) -> Any:
        def layer(i: jax.Array) -> Any:
            homes = (x[:1], Home(wide, i)), (x, Home(wide, i)), (x[:1], Home(narrow, i))
            return [matmul(rows, home.read(), home, backend=backend) for rows, home in homes]

        return lax.map(layer, jnp.arange(_LAYERS))

    wide = Dense(_noise(_LAYERS, 4096, 2048, dtype=jnp.bfloat16))
    narrow = BlockScaled(_noise(_LAYERS, 512, 2048, dtype=np.int8), _noise(_LAYERS, 512, 1), (1, 2048))
    return Work(run, (_noise(16, 2048), wide, narrow))


def _recurrence(sizes: Recurrence, length: int) -> Work:
    def run(backend: Any, terms: Terms, state: jax.Array) -> Any:
        return lax.scan(lambda s, _: wkv(terms, s, backend=backend)[::-1], state, length=_LAYERS)

    return Work(run, trial_inputs(sizes, 1, length))


def _attention(sizes: Heads, length: int) -> Work:
    """In a cache that is half full."""

    def run(backend: Any, queries: jax.Array, cache: jax.Array, last: jax.Array) -> Any:
        def layer(store: jax.Array) -> Any:
            return attend(queries, cache, cache, store, last % 2, last, backend)

        return lax.map(layer, jnp.arange(_LAYERS))

    cache = _noise(_LAYERS, 1, sizes.key_heads, 2048, sizes.size, dtype=jnp.bfloat16)
    return Work(
        run,
        (_noise(1, length, sizes.heads, sizes.size), cache, 1000 + np.arange(length, dtype=np.int32)[None]),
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

    supply = invented(family_of(config).specs(config), 0)
    return Work(run, (placed(supply, np.dtype(jnp.bfloat16), Layout()),), 2e-2)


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
