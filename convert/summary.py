"""What a checkpoint's headers say about it."""

import dataclasses
import math
from typing import Any

import jax

from zoo.convert.checkpoint import find_checkpoint
from zoo.convert.overrides import Overrides
from zoo.convert.sources import Source
from zoo.convert.weights import plan_weights
from zoo.layers.kernels import Kernels
from zoo.models import Network, family_of
from zoo.placement.choice import verdicts
from zoo.placement.devices import native_dtype
from zoo.weights import DTYPES, size_in_bytes


def summarize(
    source: Source,
    revision: str | None = None,
    config: Source | None = None,
    device: jax.Device | None = None,
) -> dict[str, Any]:
    """Family, sizes, memory and the kernels for any `device`, as JSON values.

    Of a remote checkpoint it downloads only the headers.
    """
    checkpoint = find_checkpoint(source, revision)
    plan = plan_weights(checkpoint, Overrides.of(config), values=False)
    family = family_of(plan.config)
    stored = plan.stored_dtype()
    params = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype(stored)), plan.specs)
    state_bytes = Network(params, plan.config, Kernels()).state_bytes
    dtypes = [dtype for dtype in DTYPES if family.allows_float16 or dtype.name != "float16"]
    found = verdicts("auto", plan.config, native_dtype(stored, device), device) if device else []
    return {
        "family": family.name,
        "name": plan.config.name,
        "config": dataclasses.asdict(plan.config),  # type: ignore[call-overload]
        "parameters": sum(math.prod(x.shape) for x in jax.tree.leaves(params)),
        "stored_dtype": stored.name + " and FP8" * bool(plan.fp8_block),
        "weight_bytes": {dtype.name: size_in_bytes(plan.specs, dtype) for dtype in dtypes},
        "state_bytes": state_bytes(0),
        "cache_bytes_per_token": (state_bytes(1024) - state_bytes(0)) // 1024,
        "kernels": [verdict._asdict() for verdict in found],
    }
