"""Choosing a model's kernels for the device at hand."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backends import Mosaic, is_mosaic
from pallas_kernels.cpu import cpu_features
from zoo.errors import ZooError
from zoo.layers.kernels import Forms, Kernels
from zoo.models import Config, family_of
from zoo.placement.devices import generation_of
from zoo.placement.trial import Trial
from zoo.placement.verdicts import outcome
from zoo.weights import size_in_bytes

REQUESTS = ("auto", "xla", "pallas", "numba")
_LENGTHS = {"decode": 1, "prefill": 256}
_NUMBA = {  # Each op's module, and whether it needs AVX-512 BF16.
    "matmul": ("product.numba_cpu", True),
    "attention": ("attention.numba_cpu", True),
    "wkv": ("recurrence.numba_cpu", False),
    "int4": ("product.numba_int4", False),
}
_SERVED = "they serve 16-bit models, and a recurrence with heads of size 64 or 128"
_SMALL_MODEL_BYTES = 2**25  # Below this, importing Numba takes longer than the kernels would save.


class Verdict(NamedTuple):
    phase: str
    """`"decode"` or `"prefill"`."""
    op: str
    backend: str
    reason: str
    failed: bool = False


def check_request(request: str) -> None:
    if request not in REQUESTS:
        raise ZooError(f"kernels must be one of {REQUESTS}, not {request!r}.")


def choose_kernels(
    request: str, config: Config, dtype: np.dtype, device: jax.Device, packing: str | None = None
) -> Kernels:
    """The table for `kernels=request`. A named backend serves every op that it can, or raises."""
    found = verdicts(request, config, dtype, device, packing)
    for op, reason in {v.op: v.reason for v in found if v.failed}.items():
        if request != "auto":
            raise ZooError(f"The {request} kernel for {op} cannot be used: {reason}.")
        warnings.warn(
            f"The kernel for {op} cannot be used: {reason}. Plain JAX serves in its place.", stacklevel=3
        )
    chosen: dict[str, dict[str, Any]] = {
        p: {v.op: v.backend for v in found if v.phase == p} for p in _LENGTHS
    }
    decode, prefill = (Forms(**ops) for ops in chosen.values())
    # Before jax 0.12, a GPU copies each layer's matrices out of a scanned stack to multiply several rows.
    copies = device.platform == "gpu" and jax.__version_info__ < (0, 12) and decode.matmul == "xla"
    # Before jax 0.12.2, a CPU rewrites a whole bfloat16 array to update one entry.
    rewrites = device.platform == "cpu" and dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12, 2)
    return Kernels(
        replace(decode, unroll_layers=copies), prefill, "float16" if rewrites and config.context else None
    )


def kernels_on(mesh: jax.sharding.Mesh, request: str, config: Config, dtype: np.dtype) -> Kernels:
    """XLA can divide only plain JAX."""
    if request not in ("auto", "xla"):
        raise ZooError(f"kernels={request!r} cannot run on a mesh. Leave kernels unset.")
    plain = choose_kernels("xla", config, dtype, mesh.local_devices[0])
    return replace(plain, decode=replace(plain.decode, mesh=mesh), prefill=replace(plain.prefill, mesh=mesh))


def verdicts(
    request: str, config: Config, dtype: np.dtype, device: jax.Device, packing: str | None = None
) -> list[Verdict]:
    """For each op of this model that has a kernel, the form that it takes, and why."""
    check_request(request)
    if request == "xla":
        return []
    named = request != "auto"
    backend = request if named else "numba" if device.platform == "cpu" else "pallas"
    small = backend == "numba" and size_in_bytes(family_of(config).specs(config), dtype) < _SMALL_MODEL_BYTES
    reason = "the model is too small to gain" if small and not named else obstacle(backend, device)
    form = "xla" if reason else backend if backend == "numba" else mosaic_for(device)
    trials = list(trials_for(config, dtype, form, packing))
    if named and (reason or not trials):
        raise ZooError(f"kernels={request!r} cannot run {config.name} here: {reason or _SERVED}.")
    if reason:
        return [Verdict(phase, trial.op, "xla", f"no {backend} kernels: {reason}") for phase, trial in trials]
    return [_judged(phase, trial, backend, named, device) for phase, trial in trials]


def obstacle(backend: str, device: jax.Device) -> str | None:
    """Why this backend's kernels cannot run on `device`, if they cannot."""
    if backend == "numba":
        usable = device.platform == "cpu" and {"avx2", "fma"} <= cpu_features()
        return None if usable else "they need the numba package, and a CPU with AVX2"
    if generation_of(device) < 8:
        return f"they need an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"
    return None if jax.__version_info__ >= (0, 11, 2) else "they need jax 0.11.2 or later"


def mosaic_for(device: jax.Device) -> Mosaic:
    return "overlapped" if generation_of(device) >= 9 else "pallas"


def trials_for(
    config: Config, dtype: np.dtype, backend: str, packing: str | None = None
) -> Iterator[tuple[str, Trial]]:
    """Each phase's ops that `backend` has a kernel for, in this model's sizes."""
    family, narrow, on_gpu = family_of(config), dtype == jnp.bfloat16, is_mosaic(backend)
    # Before Hopper, jax 0.11 cannot lower a pipeline whose length is data.
    attends = backend == "overlapped" or jax.__version_info__ >= (0, 12)
    recurrence, heads, streams = family.recurrence(config), family.heads(config), family.streams(config)
    for phase, length in _LENGTHS.items():
        if narrow:
            yield phase, Trial("matmul")
        if not on_gpu and packing == "int4" and dtype.itemsize == 2:  # It rounds the activations.
            yield phase, Trial("int4")
        if recurrence and recurrence.size in (64, 128):
            yield phase, Trial("wkv", recurrence, length)
        if narrow and config.context and (not on_gpu or (attends and heads and heads.size in (64, 128))):
            yield phase, Trial("attention", heads, length)
        if on_gpu and narrow and getattr(config, "experts", None):
            yield phase, Trial("experts", None, length)
        if on_gpu and streams > 1 and config.width % 512 == 0:
            yield phase, Trial("streams", (streams, config.width), length)
    if on_gpu and narrow and (shallow := family.fused(config)):
        yield "decode", Trial("layers", shallow)


def _judged(phase: str, trial: Trial, backend: str, named: bool, device: jax.Device) -> Verdict:
    """A GPU kernel must match plain JAX and, unless it was named, be faster."""
    if (
        backend == "numba"
    ):  # The CPU's instructions decide, since a trial would add seconds to the first start.
        module, needs_bfloat16 = _NUMBA[trial.op]
        loses = (trial.op, phase, named) == ("wkv", "decode", False)  # With AVX2, to plain JAX.
        if (needs_bfloat16 or loses) and "avx512bf16" not in cpu_features():
            return Verdict(phase, trial.op, "xla", "the CPU lacks AVX-512 BF16", failed=named)
        try:
            import_module(f"pallas_kernels.{module}")
        except Exception as error:
            return Verdict(phase, trial.op, "xla", f"{type(error).__name__}: {error}", failed=True)
        return Verdict(phase, trial.op, backend, "the CPU has its instructions")
    if isinstance(ratio := outcome(trial, mosaic_for(device), device), str):
        return Verdict(phase, trial.op, "xla", ratio, failed=True)
    form = mosaic_for(device) if ratio > 1 or named else "xla"
    return Verdict(phase, trial.op, form, f"the kernel ran at {ratio:.2f}x the speed of plain JAX")
