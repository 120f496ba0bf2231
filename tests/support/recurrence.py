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


def check(backend, length, low_rank=True, tolerance=2e-4, **sizes):
    terms, state, mask, resets = inputs(length, low_rank, **sizes)
    cases = (terms, {}), (terms, {"mask": mask, "resets": resets}), (hardest(terms), {})
    for terms, options in cases:
        got = jax.jit(partial(wkv, backend=backend))(terms, state, **options)
        for x, wanted in zip(got, exact(terms, state, **options), strict=True):
            np.testing.assert_allclose(x, wanted, rtol=0, atol=tolerance)


def hardest(terms):
    """The first row has the strongest decay, and the second has none and repeats one key."""
    g = np.zeros_like(terms.g)
    g[0] = -1e4 if terms.a is None else -8
    if terms.a is None:
        return terms._replace(g=g)
    a = np.broadcast_to(terms.a[:, :1], g.shape)
    return terms._replace(g=g, a=a, b=-0.9 * a)


def check_gradient(length, tolerance=1e-4, low_rank=True, size=64, heads=1, **forms):
    """Along a random direction in each input, against a central difference in float64."""
    terms, state, mask, resets = inputs(length, low_rank, size=size, heads=heads)
    rng = np.random.default_rng(1)
    weights = [rng.standard_normal(x.shape) for x in (terms.v, state)]

    def energy(run, given, options):
        return sum((w * x).sum() for w, x in zip(weights, run(*given, **options), strict=True))

    for given, options in ((terms, state), {"mask": mask, "resets": resets}), ((hardest(terms), state), {}):
        leaves, structure = jax.tree.flatten(jax.tree.map(np.float64, given))
        slopes = jax.jit(jax.grad(partial(energy, partial(wkv, **forms))))(given, options)
        for i, slope in enumerate(jax.tree.leaves(slopes)):
            step = 1e-6 * rng.standard_normal(slope.shape)
            ends = ([*leaves[:i], leaves[i] + sign * step, *leaves[i + 1 :]] for sign in (1, -1))
            high, low = (energy(exact, jax.tree.unflatten(structure, x), options) for x in ends)
            assert (
                abs((np.float64(slope) * step).sum() - (high - low) / 2)
                <= tolerance * 1e-6 * np.linalg.norm(slope) + 1e-11
            )
