"""Keeping the trials' results between runs, since each compiles two programs."""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path

import jax

import pallas_kernels
from zoo.atomic import replacing
from zoo.cache import cache_folder
from zoo.errors import ZooError
from zoo.placement.trial import Trial, speedup

_UNFINISHED = "its trial never finished, so it may have crashed or hung"


@functools.cache
def outcome(trial: Trial, device: jax.Device) -> float | str:
    """The kernel's speed-up, or why it failed. It is kept for each device, jax and zoo."""
    key = repr((trial, device.device_kind, jax.__version__, _code()))
    file = cache_folder() / "trials" / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError, ValueError):
        known = json.loads(file.read_bytes())
        if isinstance(known, str) or (isinstance(known, float) and 0 < known < 1e6):
            return known
    _keep(file, _UNFINISHED)
    kept: float | str | None = None
    try:
        found = kept = speedup(trial, device) or "its results differ from plain JAX's"
    except Exception as error:  # The kernels stand on unstable APIs.
        found = f"{type(error).__name__}: {error}"[:500]
        kept = found if "CUDA_ERROR_ILLEGAL" in str(error) or "CUDA_ERROR_LAUNCH" in str(error) else None
    finally:
        _keep(file, kept)
    return found


def _keep(file: Path, found: float | str | None) -> None:
    """`None` has it tried again. A fault that leaves the GPU unusable must not be."""
    with suppress(ZooError), replacing(file) as scratch:  # The cache may be read-only.
        scratch.write_text(json.dumps(found))


@functools.cache
def _code() -> str:
    roots = Path(pallas_kernels.__file__).parent, Path(__file__).parents[1]
    files = sorted(file for root in roots for file in root.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
