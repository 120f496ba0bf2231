"""Where each parameter lies: on one device or divided over a mesh, and perhaps partly on the host."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from zoo.errors import ZooError
from zoo.placement.devices import default_device
from zoo.weights.sharding import AXES, MODEL, divided, matrix_shardings, split_of
from zoo.weights.supply import stack_of


@dataclass(frozen=True)
class Layout:
    device: jax.Device | None = None
    """With neither this nor a mesh, arrays go to JAX's default device and are not tied to it."""
    mesh: jax.sharding.Mesh | None = None
    layers: Fraction = Fraction(1)
    """The share of the layers whose large matrices are on the device. The rest stream from the host."""
    experts: Fraction = Fraction(1)
    """The same for routed experts."""

    @property
    def lead(self) -> jax.Device:
        """One of its devices, which is this process's."""
        return self.mesh.local_devices[0] if self.mesh else self.device or default_device()

    def kept(self, parameter: Any) -> int | None:
        """How many of its layers are on the device, if not all."""
        stack = stack_of(parameter)
        if not stack or parameter.values.sensitive:
            return None
        share = self.experts if len(stack) > 1 else self.layers
        return int(stack[0] * share) if share < 1 else None

    def shardings(self, parameter: Any) -> Any:
        """For each of a parameter's specs."""
        mesh = self.mesh or jax.sharding.Mesh([self.lead], (MODEL,))
        if not (split := jax.tree.leaves(parameter)[0].split):
            return jax.tree.map(lambda spec: divided(mesh, spec.shape, {}), parameter)
        return matrix_shardings(mesh, parameter, split_of(mesh, parameter, split))


def parse_mesh(mesh: Any, device: jax.Device | None) -> jax.sharding.Mesh | None:
    """From a `Mesh`, a count of devices, or each axis's size. XLA is left to divide the activations."""
    if mesh is None:
        return None
    if isinstance(mesh, jax.sharding.Mesh):
        if device is not None:
            raise ZooError("A Mesh names its devices, so leave device unset.")
        devices, names = mesh.devices, mesh.axis_names
        names = (MODEL,) if len(names) == 1 and names[0] not in AXES else names
    else:
        sizes = mesh if isinstance(mesh, dict) else {MODEL: mesh}
        if not sizes or not all(
            isinstance(n, int | np.integer) and n is not True and n > 0 for n in sizes.values()
        ):
            raise ZooError(f"mesh must be a jax.sharding.Mesh, a count, or each axis's size, not {mesh!r}.")
        present, count = (
            jax.devices((device or default_device()).platform),
            int(np.prod(list(sizes.values()))),
        )
        present = present[present.index(device) if device else 0 :]
        if count > len(present):
            raise ZooError(f"mesh asks for {count} devices, and JAX has {len(present)} from {present[0]} on.")
        devices, names = np.reshape(present[:count], tuple(sizes.values())), tuple(sizes)
    for name in set(names) - set(AXES):
        raise ZooError(f"A mesh's axes are named from {AXES}, and this one has {name!r}.")
    found = jax.sharding.Mesh(devices, names)
    if not found.local_devices:
        raise ZooError("The mesh has none of this process's devices.")
    return found
