"""Timing a device: its limits, each form of each op, and whole models through `generate`."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import Backend, Terms, wkv
from zoo.loading import random
from zoo.model import Model
from zoo.models import family_of, preset
from zoo.models.family import Recurrence
from zoo.placement.candidates import backends_for, form_of, obstacle, trials_for
from zoo.placement.compiler import jit
from zoo.placement.devices import device_of
from zoo.placement.trial import Trial, best_seconds
from zoo.placement.verdicts import outcome
from zoo.placement.workloads import trial_inputs
from zoo.weights import Dense, linear
from zoo.weights.quantising import Quantisation
from zoo.weights.supply import parameters

_PROMPT, _NEW_TOKENS, _BATCH = 512, 64, 16


class Measurement(NamedTuple):
    name: str
    rate: float
    unit: str
    compile_seconds: float
    share_of_limit: float | None = None
    """The least time that a step's bytes or its operations could take, over the time that it took."""
    speedup: float | None = None
    """A kernel's, over its reference."""


Limits = tuple[Measurement, Measurement]


def measure(
    shapes: Sequence[str] | None, dtype: str, kernels: str, device: jax.Device, quantize: str | None = None
) -> Iterator[Measurement]:
    """Measurements, each as soon as it is made."""
    on_cpu = device.platform == "cpu"
    shapes = shapes or (["rwkv7-0.1b", "rwkv7-0.4b"] if on_cpu else ["rwkv7-1.5b", "alodlm-1.7b", "glm5-mid"])
    configs, limits = [preset(shape) for shape in shapes], None
    how, timed = Quantisation.of(quantize), set[Trial]()
    for shape, config in zip(shapes, configs, strict=True):
        model = random(config, dtype=dtype, kernels=kernels, device=device, quantize=quantize)
        specs = family_of(config).specs(config)
        if limits is None:
            limits = device_limits(model)
            yield from limits
        if recurrence := family_of(config).recurrence(config):
            yield from _recurrence(shape, recurrence, device)
        if kernels != "xla":
            yield from _ops(shape, model, how.specs(specs) if how else specs, timed)
        yield from _end_to_end(shape, model, limits)


def _timed(name: str, work: float, unit: str, function: Callable[..., Any], *args: Any) -> Measurement:
    start = time.perf_counter()
    compiled = jit(function).lower(*args).compile()
    compile_seconds = time.perf_counter() - start
    return Measurement(name, work / best_seconds(compiled, *args), unit, compile_seconds)


def device_limits(model: Model) -> Limits:
    """The best rates of the model's own product: on one row with a matrix beyond any cache, and on many."""
    device = device_of(model)

    def product(name: str, unit: str, rows: int, outputs: int, width: int) -> Measurement:
        x, matrix = (
            jnp.ones((rows, width), device=device),
            jnp.ones((outputs, width), model.dtype, device=device),
        )
        work = matrix.nbytes if rows == 1 else 2 * rows * matrix.size
        return _timed(
            name,
            work / 1e9,
            unit,
            lambda x, w: linear(model.kernels.for_length(rows).bind(Dense(w)), x),
            x,
            matrix,
        )

    rows, side = (512, 2048) if device.platform == "cpu" else (8192, 8192)
    memory = product("memory limit", "GB/s", 1, 2**17, 4096)
    return memory, product("matmul limit", "GFLOP/s", rows, side, side)


def _ops(shape: str, model: Model, specs: Any, timed: set[Trial]) -> Iterator[Measurement]:
    """The work of the trials at load, with each kernel and without. Those already `timed` are left out."""
    device = device_of(model)
    for backend in backends_for(device):
        if obstacle(backend, device):
            continue
        for phase, trial in trials_for(model.config, specs, model.dtype, form_of(backend, device)):
            if trial in timed or (backend == "numba" and trial.op != "wkv"):  # The CPU's show in the limits.
                continue
            timed.add(trial)
            if backend != "numba" and isinstance(reason := outcome(trial, device), str):
                warnings.warn(f"{trial.backend} is not timed for {trial.op}: {reason}.", stacklevel=2)
                continue
            run, inputs, _ = trial.work()
            plain, kernel = (
                _timed(
                    f"{shape} {phase} {trial.op}, {form}",
                    1,
                    "runs/s",
                    partial(run, form),
                    *jax.device_put(inputs, device),
                )
                for form in ("xla", trial.backend)
            )
            yield from (plain, kernel._replace(speedup=kernel.rate / plain.rate))


def _recurrence(shape: str, recurrence: Recurrence, device: jax.Device) -> Iterator[Measurement]:
    """The two plain forms."""
    terms, state = jax.device_put(trial_inputs(recurrence, 1, _PROMPT), device)
    forms: tuple[Backend, ...] = "scan", "chunked"
    for form in forms:
        for name, work in (
            ("", partial(wkv, backend=form)),
            (" gradient", jax.grad(partial(_energy, backend=form))),
        ):
            yield _timed(f"{shape} recurrence{name}, {form}", _PROMPT, "tokens/s", work, terms, state)


def _energy(terms: Terms, state: jax.Array, backend: Backend) -> jax.Array:
    return (wkv(terms, state, backend=backend)[0] ** 2).sum()


def least_seconds(model: Model, rows: int, limits: Limits, *, head: bool = True) -> float:
    """The longer of one pass's bytes at the memory rate and its operations at the matmul rate.

    Each row's experts are taken to be drawn at random.
    """
    experts = getattr(model.config, "experts", None)
    chosen = experts.active / experts.count if experts else 1
    table = family_of(model.config).head(model.params)
    read, used = head * _bytes(table), head * math.prod(table.shape)
    for path, x in parameters(model.params).items():
        if not path.startswith(("embedding", "head", "draft.")):
            share = chosen if ".routed." in path else 1
            read, used = read + _bytes(x) * (1 - (1 - share) ** rows), used + math.prod(x.shape) * share
    return float(max(read / limits[0].rate, 2 * used * rows / limits[1].rate) / 1e9)


def _bytes(parameter: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(parameter))


def _end_to_end(shape: str, model: Model, limits: Limits) -> Iterator[Measurement]:
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(_BATCH, _PROMPT))

    def decode(name: str, rows: int, new: int) -> Measurement:
        runs = [model.generate(ids[:rows, :8], max_new_tokens=new, stop_tokens=(), seed=0) for _ in range(4)]
        seconds = min(run[0].wall_seconds - run[0].prefill_seconds for run in runs[1:])
        passes = max(getattr(result, "recurrent_passes", new) for result in runs[0])
        width = sum(getattr(result, "loop_token_passes", new) for result in runs[0]) // passes
        share = passes * least_seconds(model, width, limits) / seconds
        return Measurement(
            f"{shape} {name}", rows * new / seconds, "tokens/s", runs[0][0].compile_seconds, share
        )

    yield decode("decode", 1, _NEW_TOKENS)
    yield decode(f"decode, {_BATCH} sequences", _BATCH, _NEW_TOKENS // 4)
    runs = [model.generate(ids[0], max_new_tokens=1) for _ in range(4)]
    seconds, calls = min(run.prefill_seconds for run in runs[1:]), getattr(model.config, "stores", None)
    least = least_seconds(model, _PROMPT, limits, head=False) * (calls / model.config.layers if calls else 1)
    yield Measurement(
        f"{shape} prefill of {_PROMPT}",
        _PROMPT / seconds,
        "tokens/s",
        runs[0].compile_seconds,
        least / seconds,
    )
