"""Choosing a model's kernels for the device at hand."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.cpu import cpu_features
from zoo.errors import ZooError
from zoo.layers.kernels import Forms, Kernels
from zoo.models import Config
from zoo.placement.candidates import LENGTHS, SERVED, backends_for, form_of, obstacle, trials_for
from zoo.placement.spreading import first_process
from zoo.placement.trial import Trial
from zoo.placement.verdicts import outcome
from zoo.weights import size_in_bytes
from zoo.weights.quantising import packing_of

REQUESTS = ("auto", "xla", *SERVED)
_NUMBA = {  # Each op's module, and whether it needs AVX-512 BF16.
    "matmul": ("product.numba_cpu", True),
    "attention": ("attention.numba_cpu", True),
    "wkv": ("recurrence.numba_cpu", False),
    "quantised": ("product.numba_int4", False),
}
_SMALL_MODEL_BYTES = 2**25  # Below this, importing Numba takes longer than the kernels would save.
_STRIDE_BYTES = 2**34  # A call that reads this many outlasts the host's work for the next.
_UNDIVIDED = ("layers", "step", "sparse", "peaks")  # The ops that a mesh leaves to the others.


class Verdict(NamedTuple):
    phase: str
    """`"decode"` or `"prefill"`."""
    op: str
    backend: str
    reason: str
    failed: bool = False


class _Finding(NamedTuple):
    backend: str
    reason: str
    speedup: float = 0.0
    failed: bool = False


def check_request(request: str) -> None:
    if request not in REQUESTS:
        raise ZooError(f"kernels must be one of {REQUESTS}, not {request!r}.")


def choose_kernels(
    request: str,
    config: Config,
    specs: Any,
    dtype: np.dtype,
    device: jax.Device,
    mesh: jax.sharding.Mesh | None = None,
) -> Kernels:
    """The table for `kernels=request`. A named backend serves every op that it can, or raises."""
    found = verdicts(request, config, specs, dtype, device, divided=mesh is not None)
    for op, reason in {v.op: v.reason for v in found if v.failed}.items():
        if request != "auto":
            raise ZooError(f"The {request} kernel for {op} cannot be used: {reason}.")
        warnings.warn(
            f"The kernel for {op} cannot be used: {reason}. Plain JAX serves in its place.", stacklevel=3
        )
    forms = ["xla", *(form_of(backend, device) for backend in SERVED)]
    picks = first_process(mesh, np.array([0, *(forms.index(v.backend) for v in found)]))[1:]
    chosen: dict[str, dict[str, Any]] = {phase: {"mesh": mesh} for phase in LENGTHS}
    for verdict, pick in zip(found, picks, strict=True):
        chosen[verdict.phase][verdict.op] = forms[pick]
    decode, prefill = (Forms(**ops) for ops in chosen.values())
    on_gpu, stride = device.platform == "gpu", _STRIDE_BYTES // size_in_bytes(specs, dtype)
    # Before jax 0.12, a GPU copies each layer's matrices out of a scanned stack to multiply several rows.
    copies = on_gpu and jax.__version_info__ < (0, 12) and decode.matmul == "xla" and not packing_of(specs)
    # Before jax 0.12.2, a CPU rewrites a whole bfloat16 array to update one entry.
    rewrites = device.platform == "cpu" and dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12, 2)
    return Kernels(
        replace(decode, unroll_layers=copies),
        prefill,
        cache_dtype="float16" if rewrites and config.context else None,
        stride=1 << min(max(stride, 1), 8).bit_length() - 1 if on_gpu else None,
    )


def verdicts(
    request: str, config: Config, specs: Any, dtype: np.dtype, device: jax.Device, *, divided: bool = False
) -> list[Verdict]:
    """For each op of this model that has a kernel, the form that it takes, and why."""
    check_request(request)
    named, findings = request != "auto", defaultdict[tuple[str, str], list[_Finding]](list)
    for backend in () if request == "xla" else (request,) if named else backends_for(device):
        reason = obstacle(backend, device)
        if backend == "numba" and divided:
            reason = "they cannot run on a mesh"
        elif backend == "numba" and not named and size_in_bytes(specs, dtype) < _SMALL_MODEL_BYTES:
            reason = "the model is too small to gain"
        trials = [
            (phase, trial)
            for phase, trial in trials_for(config, specs, dtype, form_of(backend, device))
            if not (divided and trial.op in _UNDIVIDED)
        ]
        if named and (reason or not trials):
            reason = reason or f"they serve {SERVED[backend]}"
            raise ZooError(f"kernels={request!r} cannot run {config.name} here: {reason}.")
        for phase, trial in trials:
            findings[phase, trial.op].append(
                _Finding("xla", f"no {backend} kernels: {reason}")
                if reason
                else _by_rule(phase, trial.op, named)
                if backend == "numba"
                else _by_trial(trial, device)
            )
    return [_best(*key, found, named) for key, found in findings.items()]


def _best(phase: str, op: str, findings: Sequence[_Finding], named: bool) -> Verdict:
    """A kernel must match plain JAX and, unless it was named, be faster."""
    best, reason = max(findings, key=lambda x: x.speedup), "; ".join(x.reason for x in findings)
    if best.speedup > (0 if named else 1):
        return Verdict(phase, op, best.backend, reason)
    return Verdict(phase, op, "xla", reason, any(x.failed for x in findings))


def _by_trial(trial: Trial, device: jax.Device) -> _Finding:
    if isinstance(found := outcome(trial, device), str):
        return _Finding("xla", f"{trial.backend} failed: {found}", failed=True)
    return _Finding(trial.backend, f"{trial.backend} ran at {found:.2f}x the speed without it", found)


def _by_rule(phase: str, op: str, named: bool) -> _Finding:
    """The CPU's instructions decide, since a trial would add seconds to the first start."""
    module, needs_bfloat16 = _NUMBA[op]
    loses = (op, phase, named) == ("wkv", "decode", False)  # With AVX2, to plain JAX.
    if (needs_bfloat16 or loses) and "avx512bf16" not in cpu_features():
        return _Finding("xla", "the CPU lacks AVX-512 BF16", failed=named)
    try:
        import_module(f"pallas_kernels.{module}")
    except Exception as error:
        return _Finding("xla", f"{type(error).__name__}: {error}", failed=True)
    return _Finding("numba", "the CPU has its instructions", np.inf)
