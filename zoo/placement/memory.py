"""The memory that a model will need, worked out from its specs, and fitting it to what there is."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from zoo.errors import ZooError
from zoo.layers.kernels import Kernels
from zoo.models import Config, Network, family_of
from zoo.placement.devices import is_host
from zoo.placement.layout import Layout, parse_mesh
from zoo.weights import Dense, Quantised
from zoo.weights.quantising import KINDS, Quantisation, packing_of
from zoo.weights.supply import parameters, shapes_of, stack_of

_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


class Needs(NamedTuple):
    """In bytes, for each device."""

    weights: int
    state: int
    workspace: int
    hosted: int
    """The offloaded weights."""

    @property
    def device(self) -> int:
        return self.weights + self.state + self.workspace


class Room(NamedTuple):
    device: float
    host: float
    pinned: float = math.inf

    @classmethod
    def of(cls, layout: Layout) -> "Room":
        """An accelerator's is what is free of JAX's pool. Pinned pages cannot swap, and XLA caps them."""
        stats, memory = layout.lead.memory_stats() or {}, psutil.virtual_memory().total
        free = stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)
        cap = float(os.environ.get(_PINNED_LIMIT, 64)) * 2**30 if layout.lead.platform == "gpu" else math.inf
        return cls(
            free, memory + psutil.swap_memory().total, math.inf if is_host(layout.lead) else min(cap, memory)
        )


@dataclass(frozen=True)
class Footprint:
    """A model in one precision."""

    config: Config
    specs: Any
    dtype: np.dtype
    tokens: int = 4096
    """Of the one sequence that it has room for, which is read an eighth at a time."""

    def needs(self, layout: Layout) -> Needs:
        weights = hosted = streamed = unpacked = 0
        for node in parameters(self.specs).values():
            size = sum(
                math.prod(sharding.shard_shape(spec.shape)) * spec.dtype(self.dtype).itemsize
                for spec, sharding in zip(*map(jax.tree.leaves, (node, layout.shardings(node))), strict=True)
            )
            kept, stack = layout.kept(node), stack_of(node)
            near = size if kept is None else size * kept // stack[0]
            weights, hosted = weights + near, hosted + size - near
            streamed += 0 if kept is None else 2 * size // math.prod(stack)  # One in use, and one on its way.
            if isinstance(node, Quantised):
                unpacked = max(unpacked, math.prod(node.shape[-2:]) * self.dtype.itemsize)
        network = Network(shapes_of(self.specs, self.dtype), self.config, Kernels())
        state = 2 * network.state_bytes(min(self.config.context or 0, self.tokens))  # A call copies it.
        return Needs(weights, state, pass_bytes(network, self.tokens // 8) + streamed + unpacked, hosted)

    def shortfall(self, layout: Layout, room: Room) -> tuple[float, float]:
        """On each device, and on the host. A CPU's devices share the host's memory."""
        needs, devices = self.needs(layout), len(layout.mesh.local_devices) if layout.mesh else 1
        on_host = devices * (needs.hosted + needs.device * is_host(layout.lead))
        return needs.device - room.device, max(on_host - room.host, devices * needs.hosted - room.pinned)

    def offloading(self, layout: Layout, budget: float) -> Layout:
        """With as much on the device as `budget` holds. Experts leave first: a token needs only a few."""
        steps = [Fraction(n, self.config.layers) for n in range(self.config.layers, -1, -1)]
        choices = [replace(layout, experts=share) for share in steps]
        choices += [replace(choices[-1], layers=share) for share in steps]
        return next((choice for choice in choices if self.needs(choice).device <= budget), choices[-1])


def pass_bytes(network: Network, tokens: int) -> int:
    """About what reading `tokens` at once takes, for the float32 activations of one layer, or the logits."""
    stacks = [x for x in parameters(network.params).values() if isinstance(x, Dense) and stack_of(x)]
    widest = max((max(x.shape[-2:]) for x in stacks), default=0)
    return 4 * tokens * max(3 * widest + 16 * network.config.width, 2 * network.config.vocab_size)


def fitted(
    model: Footprint, layout: Layout, budget: int | None, *, mapped: bool = False, is_strategy: bool = False
) -> Layout:
    """`layout`, offloading what is beyond any `budget`. It raises if the model cannot fit.

    Without a budget, a short sequence is enough. Weights that are `mapped` from a file can leave the
    host's memory when that is short.
    """
    planned, whole = model if budget else replace(model, tokens=256), Room.of(layout)
    room = whole._replace(device=min(whole.device, budget or math.inf))
    chosen = model.offloading(layout, room.device) if budget else layout
    (on_device, on_host), needs = planned.shortfall(chosen, room), planned.needs(chosen)
    if on_device > 0:
        limit = "max_device_memory allows" if room.device == budget else "JAX's pool has"
        cause = (
            f"needs {size_text(needs.device)} on the device ({size_text(needs.weights)} of weights, "
            f"{size_text(needs.state)} of state and {size_text(needs.workspace)} of workspace), "
            f"and {limit} {size_text(room.device)}: {size_text(on_device)} is missing"
        )
    elif on_host > 0 and not (mapped and not needs.hosted):
        present = min(room.host, room.pinned) if needs.hosted else room.host
        cause = f"needs {size_text(on_host + present)} of the host's {size_text(present)}: "
        cause += f"{size_text(on_host)} is missing"
    else:
        return chosen
    cures = "; ".join(_cures(model, Layout(layout.device, layout.mesh), room, whole, bool(budget)))
    advice = f"It would fit with any of these{', in place of the strategy' * is_strategy}: {cures}"
    advice = advice if cures else "No setting makes it fit on this machine"
    if layout.lead.platform == "gpu":
        advice += (
            ". Before JAX starts, XLA_PYTHON_CLIENT_MEM_FRACTION can raise its pool from 75% of a GPU, "
            f"and {_PINNED_LIMIT} the host memory for offloading from 64"
        )
    raise ZooError(f"{model.config.name} {cause}. {advice}.")


def quantised_forms(model: Footprint) -> dict[str, Footprint]:
    """`model` under each `quantize`, unless it has had one."""
    plain, kinds = (
        family_of(model.config).specs(model.config),
        () if packing_of(model.specs) in KINDS else KINDS,
    )
    return {kind: replace(model, specs=Quantisation(kind).specs(plain)) for kind in kinds}


def _cures(model: Footprint, layout: Layout, room: Room, whole: Room, offloads: bool) -> Iterator[str]:
    def fits(model: Footprint, layout: Layout, room: Room, offloads: bool) -> bool:
        return max(model.shortfall(model.offloading(layout, room.device) if offloads else layout, room)) <= 0

    forms = [("dtype='bfloat16'", replace(model, dtype=np.dtype(jnp.bfloat16)))] * (model.dtype.itemsize > 2)
    forms += [(f"quantize='{kind}'", form) for kind, form in quantised_forms(model).items()]
    yield from (argument for argument, form in forms if fits(form, layout, room, offloads))
    if offloads:
        least = model.needs(model.offloading(layout, 0)).device
        if room.device < least <= whole.device and fits(model, layout, whole._replace(device=least), True):
            yield f"max_device_memory={least}"
    elif math.isfinite(room.device):
        safe = room._replace(device=0.95 * room.device)
        argument = f"max_device_memory='{int(safe.device // 10**6)}MB'"
        offloaded = ((argument, model), *((f"{argument} with {more}", form) for more, form in forms))
        yield from [text for text, form in offloaded if fits(form, layout, safe, True)][:1]
    devices = jax.local_devices(backend=layout.lead.platform)
    more = len(devices) > (layout.mesh.size if layout.mesh else 1)
    if more and fits(model, Layout(mesh=parse_mesh(len(devices), devices[0])), room, offloads):
        yield f"mesh={len(devices)}"


def parse_size(size: Any) -> int | None:
    """Bytes, from a number or from text such as `"4GiB"` or `"1.5 GB"`."""
    if size is None:
        return None
    parts = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    count = parts and int(float(parts[1]) * (1024 if parts[3] else 1000) ** (" kmgt".index(parts[2] or " ")))
    if not count:
        raise ZooError(
            f"max_device_memory must be a number of bytes, or a size such as '4GiB', not {size!r}."
        )
    return count


def size_text(count: float) -> str:
    units = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    return next((f"{count / size:.2f} {unit}" for unit, size in units if count >= size), f"{count:.0f} bytes")
