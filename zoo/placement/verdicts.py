"""Keeping the trials' results between runs, since each compiles two programs."""

import functools
import hashlib
from contextlib import suppress
from pathlib import Path

import jax

import pallas_kernels
from pallas_kernels.backends import Mosaic
from zoo.atomic import replacing
from zoo.cache import cache_folder
from zoo.errors import ZooError
from zoo.placement.trial import Trial, speedup


@functools.cache
def known_speedup(trial: Trial, backend: Mosaic, device: jax.Device) -> float:
    """`speedup`, measured once for each kind of device, version of jax and state of the kernels' code."""
    key = repr((trial, backend, device.device_kind, jax.__version__, _code()))
    file = cache_folder() / "trials" / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError, ValueError):
        if 0 <= (known := float(file.read_text())) < 1e6:
            return known
    measured = speedup(trial, backend, device)
    with suppress(ZooError), replacing(file) as scratch:  # The cache may be read-only.
        scratch.write_text(f"{measured}\n")
    return measured


@functools.cache
def _code() -> str:
    files = sorted(Path(pallas_kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
