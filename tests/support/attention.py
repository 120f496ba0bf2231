"""Inputs for attention, and its value in float64."""

import numpy as np


def inputs(length, capacity, size, dtype):
    rng = np.random.default_rng(length)
    q = 2 * rng.standard_normal((2, length, 6, size)).astype(np.float32)
    keys, values = rng.standard_normal((2, 3, 2, 2, capacity, size)).astype(dtype)
    last = rng.integers(-1, capacity, (2, length), np.int32)
    last[1, -1] = capacity - 1
    return q, keys, values, 2, rng.integers(0, last // 2 + 2, dtype=np.int32), last


def oracle(q, keys, values, store, first, last):
    y = np.zeros(q.shape)
    for b, t, h in np.ndindex(q.shape[:3]):
        k, v = (np.float64(x[store, b, h // 3, first[b, t] : last[b, t] + 1]) for x in (keys, values))
        odds = np.exp(k @ q[b, t, h] / np.sqrt(q.shape[-1]))
        y[b, t, h] = odds @ v / (odds.sum() or 1)
    return y
