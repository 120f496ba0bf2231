"""Which kernels a device can run, and which of them a model could use."""

from collections.abc import Iterator
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backends import is_mosaic
from pallas_kernels.cpu import cpu_features
from zoo.models import Config, family_of
from zoo.placement.devices import generation_of
from zoo.placement.trial import Trial
from zoo.weights import Dense
from zoo.weights.quantising import Packing
from zoo.weights.supply import parameters

LENGTHS = {"decode": 1, "prefill": 256}
SERVED = {
    "numba": "16-bit models, and a recurrence with heads of size 64 or 128",
    "pallas": "bfloat16 models on a GPU, and a recurrence with heads of size 64 or 128",
    "triton": "RWKV-7 and KDA in 16 bits, with heads of size 64 or 128",
    "cudnn": "16-bit attention with heads of size 64 or 128",
}
"""By the names that `kernels=` takes."""
_TRITON = "they need jax 0.11, jax-triton 0.4.1 and triton 3.7 or later, as zoo's triton extra installs"


def backends_for(device: jax.Device) -> tuple[str, ...]:
    return {"cpu": ("numba",), "gpu": ("pallas", "triton", "cudnn")}.get(device.platform, ("pallas",))


def obstacle(backend: str, device: jax.Device) -> str | None:
    """Why this backend's kernels cannot run on `device`, if they cannot."""
    if backend == "numba":
        usable = device.platform == "cpu" and {"avx2", "fma"} <= cpu_features()
        return None if usable else "they need the numba package, and a CPU with AVX2"
    if generation_of(device) < 8 and (backend, device.platform) != ("pallas", "tpu"):
        others = ", or a TPU" * (backend == "pallas")
        return f"they need an NVIDIA GPU from Ampere on{others}, and the device is {device.device_kind}"
    if backend == "triton":
        found = {name: _version(name) for name in ("jax", "jax-triton", "triton")}
        if found["jax"][:2] == (0, 11) and found["jax-triton"] >= (0, 4, 1) and found["triton"] >= (3, 7):
            return None
        here = (
            f"{name} {'.'.join(map(str, version))}" if version else f"no {name}"
            for name, version in found.items()
        )
        return f"{_TRITON}; there is {', '.join(here)}"
    return (
        None if backend == "cudnn" or jax.__version_info__ >= (0, 11, 2) else "they need jax 0.11.2 or later"
    )


def form_of(backend: str, device: jax.Device) -> str:
    """What `Forms` calls this backend on this device."""
    if backend != "pallas":
        return backend
    return "tpu" if device.platform == "tpu" else "overlapped" if generation_of(device) >= 9 else "pallas"


def trials_for(config: Config, specs: Any, dtype: np.dtype, form: str) -> Iterator[tuple[str, Trial]]:
    """Each phase's ops that `form` has a kernel for, in this model's sizes."""
    for phase, length in LENGTHS.items():
        for op, *sizes in _ops(config, specs, dtype, form, length):
            yield phase, Trial(op, form, tuple(sizes))


def _ops(config: Config, specs: Any, dtype: np.dtype, form: str, length: int) -> Iterator[tuple[Any, ...]]:
    family, packing, mosaic = family_of(config), Packing.of(specs), is_mosaic(form)
    narrow, short, many = dtype == jnp.bfloat16, dtype.itemsize == 2, length > 1
    recurrence, heads, streams = family.recurrence(config), family.heads(config), family.streams(config)
    if recurrence and recurrence.size in (64, 128):
        if mosaic or form == "numba" or (form == "tpu" and many):
            yield "wkv", recurrence, length
        if mosaic and not many:
            yield "step", recurrence
        # float32 must not be rounded to tf32.
        if form == "triton" and many and short and recurrence.low_rank:
            yield from ((op, recurrence, length) for op in ("wkv", "gradient"))
    if narrow and (mosaic or form == "numba"):
        yield ("matmul",)
    if form == "numba" and short and packing and packing.name == "int4":  # It rounds the activations.
        yield ("quantised",)
    if form == "numba" and narrow and config.context:
        yield ("attention",)
    # Before Hopper, jax 0.11 cannot lower a pipeline whose length is data.
    attends = mosaic and narrow and (form == "overlapped" or jax.__version_info__ >= (0, 12))
    if heads and heads.size in (64, 128) and (attends or (form == "cudnn" and many and short)):
        yield "attention", heads, length, dtype.name
    if mosaic and streams > 1 and config.width % 512 == 0:
        yield "streams", streams, config.width, length
    if not (mosaic and narrow):
        return
    if packing:
        yield "quantised", packing
    if getattr(config, "experts", None):
        yield "experts", packing, length
    if many:
        return
    if family.decoding == "looped":
        yield "peaks", packing is not None
    if jax.__version_info__ < (0, 11, 2):  # The rest ask the kernels what suits them.
        return
    from pallas_kernels.product import mosaic_sparse

    if (shallow := family.fused(config)) and (not packing or packing.name == "int4" or packing.block is None):
        yield "layers", shallow, packing
    for shape in {x.shape[-2:] for x in parameters(specs).values() if _is_sparse(x)}:
        if mosaic_sparse.fits(*shape):
            yield "sparse", *shape


def _is_sparse(parameter: Any) -> bool:
    return type(parameter) is Dense and bool(jax.tree.leaves(parameter)[0].sparse_input)


def _version(package: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in metadata.version(package).split(".")[:3] if part.isdigit())
    except metadata.PackageNotFoundError:
        return ()
