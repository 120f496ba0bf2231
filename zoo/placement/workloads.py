"""Synthetic work for each op that has a kernel. A program has several layers, to outlast its launch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import Home, Terms, attend, head_peaks, remix, wkv
from zoo.layers.experts import Experts, ExpertSizes, mix_experts
from zoo.layers.kernels import Forms, Kernels
from zoo.layers.norms import unit_rms
from zoo.layers.ops import around_wkv
from zoo.layers.timeline import Timeline
from zoo.models import Config, Network, family_of
from zoo.models.family import Heads, Recurrence
from zoo.weights import (
    ByInput,
    Dense,
    Packed,
    Spec,
    linear,
    linears,
    map_matrices,
    matrix,
    stacked,
)
from zoo.weights.quantising import Packing

_LAYERS, _PERIOD = 8, 2**16 + 1
_EXACT, _TF32, _SIXTEEN_BITS = 1e-4, 1e-2, 2e-2


class Work(NamedTuple):
    run: Callable[..., Any]
    """`(backend, *inputs)`"""
    inputs: tuple[Any, ...]
    tolerance: float = _EXACT
    """As a share of the largest result. It is wide where the two forms round apart."""


def _product(_: str, packing: Packing | None = None) -> Work:
    """Mostly 1 and 16 rows of a stack that no cache holds. Small products try the other paths."""

    def run(backend: Any, x: jax.Array, wide: Dense, small: Dense, head: Dense, odd: list[Dense]) -> Any:
        def layer(i: jax.Array) -> Any:
            launches = (1, [wide]), (16, [wide]), (1, [small, head, *odd]), (40, [small, head])
            forms = Forms(matmul=backend, quantised=backend)
            return [
                linears(*((forms.layer(w, i), x[n : n + rows, : w.shape[-1]]) for n, w in enumerate(ws)))
                for rows, ws in launches
            ]

        return lax.map(layer, jnp.arange(_LAYERS))

    wide, small = (matrix(_LAYERS, outputs, 2048) for outputs in (8192 if packing else 4096, 128))
    weights = *_params((wide, small), packing), _params(small, packing and Packing("int8"))
    odd = _params([matrix(_LAYERS, 64, inputs) for inputs in (768, 1536, 8192)], packing)  # Other layouts.
    return Work(run, (_noise(41, 8192), *weights, odd), _SIXTEEN_BITS if packing else _EXACT)


def _sparse(kernel: Any, outputs: int, inputs: int) -> Work:
    """It has to beat the dense kernel, with half its inputs zero. A trained model has more zeros."""

    def run(backend: Any, x: jax.Array, dense: Dense, turned: Dense) -> Any:
        def product(rows: int, i: Any) -> jax.Array:
            return linear(Forms(matmul=kernel).layer(dense if backend == "xla" else turned, i), x[:rows])

        return lax.map(lambda i: product(1, i), jnp.arange(dense.shape[0])), product(2, 1)

    dense = _params(matrix(min(max(2**27 // (outputs * inputs), 2), 64), outputs, inputs))
    return Work(run, (_noise(2, inputs).clip(0), dense, ByInput(dense.values.mT)))


def _peaks(_: str, quantised: bool) -> Work:
    def run(backend: Any, x: jax.Array, head: Dense, bias: jax.Array) -> Any:
        return lax.map(lambda x: head_peaks(x, head, bias, backend=backend), x)

    head = _params(matrix(2**15, 2048, gain=2), Packing("int8") if quantised else None)
    return Work(run, (_noise(2, 16, 2048), head, _noise(2**15)))


def _experts(_: str, packing: Packing | None, length: int) -> Work:
    """Decoding has a few sequences too, which take the other product."""
    layer = ExpertSizes(8, 2, 2048, 128, 1.0, True)

    def run(backend: Any, stack: Experts, x: jax.Array) -> Any:
        def mixed(i: jax.Array, rows: int) -> jax.Array:
            return mix_experts(
                stack, i, x[:, :rows], jnp.arange(rows)[None] != 2, layer, None, Forms(experts=backend)
            )

        return lax.map(
            lambda i: [mixed(i, rows) for rows in ((1, 5) if length == 1 else (length,))], jnp.arange(2)
        )

    return Work(
        run,
        (_params(stacked(2, Experts.specs(layer, 2048)), packing), _noise(1, max(length, 5), 2048)),
        _SIXTEEN_BITS,
    )


def _recurrence(kernel: str, sizes: Recurrence, length: int) -> Work:
    """One sequence; and a few tokens of as many as take the kernel's other layout."""

    def run(backend: Any, one: Any, many: Any) -> Any:
        layers = lax.scan(lambda s, _: wkv(one[0], s, backend=backend)[::-1], one[1], length=_LAYERS)
        return layers, wkv(*many, resets=jnp.eye(*many[0].r.shape[:2]) > 0, backend=backend)

    inputs = trial_inputs(sizes, 1, length), trial_inputs(sizes, 1 + 64 // sizes.heads, min(length, 3))
    return Work(run, inputs, _TF32 if kernel == "triton" else _EXACT)


def _step(_: str, sizes: Recurrence) -> Work:
    """Of 16 sequences, one of which is padding, with a norm before and after."""

    def per_head(scale: jax.Array, terms: Terms, recur: Any) -> jax.Array:
        return unit_rms(recur(terms._replace(k=unit_rms(terms.k, 1e-6))), 1e-6) * scale

    def run(backend: Any, terms: Terms, state: jax.Array) -> Any:
        def layer(stack: jax.Array, i: jax.Array) -> Any:
            y, home = around_wkv(
                Forms(step=backend), per_head, terms.v[0, 0], terms, Home(stack, i), timeline
            )
            return home.stack, jnp.where(real[..., None], y, 0)

        real = jnp.arange(len(state))[:, None] != 2
        timeline = Timeline.of(jnp.zeros(len(state), jnp.int32), real)
        return lax.scan(layer, jnp.stack([state, -state]), jnp.arange(_LAYERS) % 2)

    return Work(run, trial_inputs(sizes, 16, 1))


def _gradient(_: str, sizes: Recurrence, length: int) -> Work:
    def run(backend: Any, terms: Terms, state: jax.Array) -> Any:
        def energy(terms: Terms, state: jax.Array) -> Any:
            resets = jnp.eye(2, length, 100, dtype=bool)
            return sum((x**2).sum() for x in wkv(terms, state, resets=resets, gradient=backend))

        return jax.grad(energy, (0, 1))(terms, state)

    return Work(run, trial_inputs(sizes, 2, length), _TF32)


def _attention(_: str, sizes: Heads, length: int, dtype: str) -> Work:
    """In a cache that is half full."""

    def run(backend: Any, queries: jax.Array, keys: jax.Array, values: jax.Array, last: jax.Array) -> Any:
        def layer(store: jax.Array) -> Any:
            return attend(queries, keys, values, store, last % 2, last, backend)

        return lax.map(layer, jnp.arange(_LAYERS))

    cache = _noise(_LAYERS, 1, sizes.key_heads, 2048, sizes.size, dtype=dtype)
    last = 1000 + np.arange(length, dtype=np.int32)[None]
    return Work(run, (_noise(1, length, sizes.heads, sizes.size), cache, -cache, last), _SIXTEEN_BITS)


def _streams(_: str, count: int, width: int, length: int) -> Work:
    def run(backend: Any, x: jax.Array, scores: jax.Array, writes: jax.Array) -> Any:
        def layer(x: jax.Array, scores: jax.Array) -> tuple[jax.Array, None]:
            return remix(x, scores, writes, x[:, 0], rounds=20, eps=1e-6, backend=backend), None

        removed = jnp.full((1, width), width**-0.5), jnp.float32(0.5)
        ablating = partial(remix, x + 1, scores[0], writes, x[:, 0] + 1, rounds=20, eps=1e-6, backend=backend)
        return lax.scan(layer, x, scores)[0], ablating(removed), ablating(None, removed)

    return Work(run, (_noise(length, count, width), _noise(_LAYERS, length, count**2), _noise(length, count)))


def _fused_layers(kernel: Any, config: Config, packing: Packing | None) -> Work:
    """A few tokens through a shallow model. It has to beat the kernels that would serve in its place."""

    def run(backend: Any, params: Any) -> Any:
        network = Network(
            params, config, Kernels(Forms(matmul=kernel, quantised=kernel, step=kernel, layers=backend))
        )
        empty = network.init_state(jnp.zeros((1, 2), jnp.uint32))
        return lax.scan(
            lambda state, token: network.advance(token, state)[::-1], empty, jnp.arange(4)[:, None, None]
        )[1]

    specs = family_of(config).specs(config)
    return Work(run, (replace(_params(specs, packing), embedding=_params(specs.embedding)),), _SIXTEEN_BITS)


WORKLOADS: dict[str, Callable[..., Work]] = {
    "matmul": _product,
    "quantised": _product,
    "sparse": _sparse,
    "peaks": _peaks,
    "experts": _experts,
    "wkv": _recurrence,
    "step": _step,
    "gradient": _gradient,
    "attention": _attention,
    "streams": _streams,
    "layers": _fused_layers,
}


def _params(specs: Any, packing: Packing | None = None) -> Any:
    """Noise in the range of each spec, with matrices in bfloat16. Codes are drawn, since rounding is slow."""

    rng = np.random.default_rng(0)

    def drawn(spec: Spec) -> Any:
        if spec.packed == np.int32:
            return _repeated(rng.integers(2**32, size=_PERIOD).astype(np.int32), spec.shape)
        low, high = (-127, 127) if spec.packed else (spec.low, spec.high)
        values = rng.uniform(low, high, _PERIOD)
        return _repeated(values.astype(spec.dtype(np.dtype(jnp.bfloat16))), spec.shape)

    def held(weight: Any) -> Any:
        if packing is None or weight.values.sensitive:
            return weight
        found: Any = packing.specs(weight.values)
        scale = weight.values.high / (4 if isinstance(found, Packed) else 128)
        return replace(found, scales=replace(found.scales, low=scale / 2, high=scale))

    return jax.tree.map(drawn, map_matrices(held, specs))


def _repeated(values: np.ndarray, shape: tuple[int, ...]) -> Any:
    """Repeating with an odd period is as good here as drawing every value, and much quicker."""
    return np.resize(values, shape)


def _noise(*shape: int, dtype: Any = np.float32) -> Any:
    return _repeated(np.random.default_rng(shape).standard_normal(_PERIOD).astype(dtype), shape)


def trial_inputs(recurrence: Recurrence, batch: int, length: int) -> tuple[Terms, Any]:
    """Terms and a state, scaled as a model's are."""
    heads, size, low_rank = recurrence
    rng = np.random.default_rng(0)
    r, g, k, v, key = rng.standard_normal((5, batch, length, heads, size), np.float32)
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    terms = Terms(r, -0.6 / (1 + np.exp(g)), k, v, *((-key, key / 2) if low_rank else ()))
    return terms, rng.standard_normal((batch, heads, size, size), np.float32)
