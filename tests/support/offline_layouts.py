"""Decoding steps compiled for GPUs that are not here, with weights that are divided or on the host."""

import json
import math
import re
import sys

import jax
import numpy as np

from tests.support import kernels
from tests.support.offline_gpu import cards, empty_state, total_bytes
from zoo.decoding.reading import _WIDEST_ON_ACCELERATORS
from zoo.layers.kernels import Kernels
from zoo.models import Network, family_of, preset
from zoo.placement.compiler import _OPTIONS
from zoo.placement.layout import Layout
from zoo.weights import block_scaled
from zoo.weights.offloaded import Offloaded
from zoo.weights.quantising import Quantisation
from zoo.weights.supply import parameters, shapes_of, with_parameters

BF16 = np.dtype("bfloat16")


def placed(specs, layout):
    def parameter(node, shapes):
        def part(count=None, memory="device"):
            return jax.tree.map(
                lambda x, on: jax.ShapeDtypeStruct(
                    (count or len(x), *x.shape[1:]), x.dtype, sharding=on.with_memory_kind(memory)
                ),
                shapes,
                jax.tree.unflatten(jax.tree.structure(shapes), jax.tree.leaves(layout.shardings(node))),
            )

        kept = layout.kept(node)
        return part() if kept is None else Offloaded(part(kept), part(node.shape[0] - kept, "pinned_host"))

    return with_parameters(
        specs, list(map(parameter, *(parameters(x).values() for x in (specs, shapes_of(specs, BF16)))))
    )


def decoding_step(network, capacity, rows=1, tokens=1):
    state = empty_state(network, rows, capacity)
    state = jax.tree.map(
        lambda x, on: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on),
        state,
        state.shardings(network.kernels.mesh),
    )

    def step(network, state):
        return network.advance(network.head(state.hidden).argmax(-1)[:, None].repeat(tokens, 1), state)[1]

    return jax.jit(step, donate_argnums=1, keep_unused=True).trace(network, state)


def abstract(config, specs, layout, backend="xla"):
    forms = kernels.forms(backend, layout.mesh)
    return Network(placed(specs, layout), config, Kernels(forms, forms))


def sizes(text, operations):
    """Of each result of these operations, in elements."""
    found = re.findall(rf"= (\(?\w+\[.*?) (?:{operations})\(", text)
    return [
        max(math.prod(map(int, filter(None, x.split(",")))) for x in re.findall(r"\[([\d,]*)\]", shapes))
        for shapes in found
    ]


def flash(packing, axes, backend):
    """Decoding, and a prefill of 8,192 tokens in the widest pieces that `generate` reads."""
    config, axes = preset("glm5.3-flash"), json.loads(axes)
    specs = family_of(config).specs(config)
    if packing == "fp8":  # As released.
        matrices = r"\.(dense|routed|shared)\.|latent\.(query_down|query_up|down|output)$"
        specs = block_scaled(
            specs, {f"{path}.scales" for path in parameters(specs) if re.search(matrices, path)}, (128, 128)
        )
    else:
        specs = Quantisation(packing).specs(specs)
    devices = np.reshape(cards("H100", math.prod(axes.values())), tuple(axes.values()))
    network = abstract(config, specs, Layout(mesh=jax.sharding.Mesh(devices, tuple(axes))), backend)
    for tokens in (1, _WIDEST_ON_ACCELERATORS):
        with jax.default_device(devices.flat[0]):
            program = decoding_step(network, 32768, tokens=tokens).lower().compile(_OPTIONS["gpu"])
        moved = sizes(program.as_text(), r"(?:all-\w+(?:-all)?|collective-permute)(?:-start)?")
        launches = program.as_text().count("mosaic_gpu")
        print(f"tokens={tokens} total={total_bytes(program)} largest={max(moved)} kernels={launches}")


if __name__ == "__main__":
    flash(*sys.argv[1:])
