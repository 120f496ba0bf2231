"""Inputs for the matrix-state recurrence, and its value in float64."""

from functools import partial

import jax
import numpy as np

from pallas_kernels import Terms, wkv


def inputs(length, low_rank, seed=0, size=64, heads=3):
    rng = np.random.default_rng(seed)
    r, k, v, key = rng.standard_normal((4, 2, length, heads, size), np.float32)
    g, rate = rng.random((2, *r.shape), np.float32)
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    mask, resets = rng.random((2, length)) < 0.8, rng.random((2, length)) < 0.15
    terms = Terms(r, -0.6 * g, k, v, *((-key, key * rate) if low_rank else ()))
    return terms, rng.standard_normal((2, heads, size, size), np.float32), mask, resets & mask


def exact(terms, state, mask=None, resets=None):
    state, y = np.array(state, np.float64), np.zeros(terms.v.shape)
    for row, t, head in np.ndindex(terms.r.shape[:3]):
        if mask is None or mask[row, t]:
            r, g, k, v, a, b = (None if x is None else np.float64(x[row, t, head]) for x in terms)
            before = state[row, head] * (resets is None or not resets[row, t])
            state[row, head] = (
                before * np.exp(g) + np.outer(v, k) + (0 if a is None else np.outer(before @ a, b))
            )
            y[row, t, head] = (before if a is None else state[row, head]) @ r
    return y, state


def check(backend, length, low_rank=True, **sizes):
    terms, state, mask, resets = inputs(length, low_rank, **sizes)
    for options in ({}, {"mask": mask, "resets": resets}):
        got = jax.jit(partial(wkv, backend=backend))(terms, state, **options)
        for x, wanted in zip(got, exact(terms, state, **options), strict=True):
            np.testing.assert_allclose(x, wanted, rtol=0, atol=2e-4)
