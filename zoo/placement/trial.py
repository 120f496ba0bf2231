"""Trying a kernel against plain JAX."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from zoo.placement.compiler import jit
from zoo.placement.workloads import WORKLOADS, Work


class Trial(NamedTuple):
    op: str
    """A field of `Forms`."""
    backend: str
    sizes: tuple[Any, ...] = ()
    """The arguments of the op's workload."""

    def work(self) -> Work:
        return WORKLOADS[self.op](self.backend, *self.sizes)


def speedup(trial: Trial, device: jax.Device) -> float:
    """How much faster the kernel runs than plain JAX, or 0 if their results differ."""
    run, inputs, tolerance = trial.work()
    inputs = jax.device_put(inputs, device)
    plain, kernel = (jit(functools.partial(run, form)) for form in ("xla", trial.backend))
    for got, expected in zip(
        *(jax.tree.leaves(jax.device_get(f(*inputs))) for f in (kernel, plain)), strict=True
    ):
        if not np.abs(got - expected).max() <= tolerance * np.abs(expected).max():
            return 0.0
    return best_seconds(plain, *inputs) / best_seconds(kernel, *inputs)


def best_seconds(function: Callable[..., Any], *args: Any, repeats: int = 10) -> float:
    """The fastest of several runs, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return min(times[1:])
