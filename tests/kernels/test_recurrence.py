from functools import partial

import jax
import numpy as np
import pytest

from pallas_kernels import Terms, wkv
from tests.support.cpu import needs_avx2
from tests.support.recurrence import check, exact, inputs

BACKENDS = ["scan", "chunked", "xla", pytest.param("numba", marks=needs_avx2)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("low_rank", [True, False])
@pytest.mark.parametrize("length", [1, 37])
def test_forms_match_float64(backend, low_rank, length):
    check(backend, length, low_rank)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_hardest_inputs(backend):
    terms, state, _, _ = inputs(200, low_rank=True)
    key = np.broadcast_to(terms.a[:, :1], terms.a.shape)
    for g in (-0.607, -1e-6):
        repeated = terms._replace(g=np.full_like(key, g), a=key, b=-0.99 * key)
        np.testing.assert_allclose(
            wkv(repeated, state, backend=backend)[0], exact(repeated, state)[0], rtol=1e-4, atol=1e-3
        )
    wild = Terms(terms.r, -np.exp(6 * terms.v), terms.k, terms.v)
    np.testing.assert_allclose(
        wkv(wild, state, backend=backend)[0], exact(wild, state)[0], rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("low_rank", [True, False])
def test_gradients_match_finite_differences(backend, low_rank):
    terms, state, mask, resets = inputs(21, low_rank)
    direction = inputs(21, low_rank, seed=1)[:2]

    def loss(run, x):
        y, last = run(*x, mask=mask, resets=resets)
        return (y**2).sum() + (last**2).sum()

    def moved(step):
        return loss(
            exact, jax.tree.map(lambda x, d: np.float64(x) + step * np.float64(d), (terms, state), direction)
        )

    grads = jax.jit(jax.grad(partial(loss, partial(wkv, backend=backend))))((terms, state))
    slope = sum(jax.tree.leaves(jax.tree.map(lambda g, d: np.vdot(np.float64(g), d), grads, direction)))
    assert slope == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-4)


@pytest.mark.parametrize("backend", ["chunked", pytest.param("numba", marks=needs_avx2)])
def test_kda_at_its_fastest_decay_with_repeated_keys(backend):
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 2, 40, 2, 128), np.float32)
    k = (k / np.linalg.norm(k, axis=-1, keepdims=True))[:, np.arange(40) // 10]
    g = np.broadcast_to(rng.choice(np.float32([0, -5, -8]), 128), k.shape)
    terms, state = Terms(q / 128, g, 0.9 * k, v, k * np.exp(g), -0.9 * k), v[:, :2, :1].repeat(128, 2)
    for got, want in zip(wkv(terms, state, backend=backend), exact(terms, state), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5)
