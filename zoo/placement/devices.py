"""Naming a device, and what it can do."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.errors import ZooError, explained


def parse_device(device: str | jax.Device | None) -> jax.Device | None:
    """A device from a name such as `"cpu"` or `"cuda:1"`. `None` stays: JAX's default."""
    if device is None or isinstance(device, jax.Device):
        return device
    parts = re.fullmatch(r"(\w+)(?::(\d+))?", str(device).lower())
    if parts is None:
        raise ZooError(f"device must be a jax.Device or a name such as 'cpu' or 'cuda:1', not {device!r}.")
    with explained(f"There is no device {device!r} here", RuntimeError, IndexError):
        return jax.local_devices(backend=parts[1])[int(parts[2] or 0)]


def default_device() -> jax.Device:
    return parse_device(jax.config.jax_default_device) or jax.local_devices()[0]


def device_of(tree: Any) -> jax.Device:
    """Where the first array in `tree` lives."""
    array = next((leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)), None)
    devices: Any = [default_device()] if array is None else array.sharding.addressable_devices
    return min(devices, key=lambda device: device.id)


def is_host(device: jax.Device) -> bool:
    """Whether its memory is the host's."""
    return bool(device.platform == "cpu")


def generation_of(device: jax.Device) -> int:
    """An NVIDIA GPU's major compute capability, and else 0. Ampere's is 8, and brings bfloat16."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0


def native_dtype(stored: np.dtype, device: jax.Device) -> np.dtype:
    """What `dtype="auto"` means: as stored, unless the GPU would widen it at every product."""
    lacks_it = stored == jnp.bfloat16 and device.platform == "gpu" and generation_of(device) < 8
    return np.dtype(np.float16) if lacks_it else stored
