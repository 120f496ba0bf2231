"""What a model's specs say about it, with no weight read."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from zoo.convert.checkpoint import find_checkpoint
from zoo.convert.overrides import Overrides
from zoo.convert.sources import Source
from zoo.convert.weights import plan_weights
from zoo.layers.kernels import Kernels
from zoo.models import Config, Network, family_of
from zoo.models.family import require_weights
from zoo.placement.choice import verdicts
from zoo.placement.devices import native_dtype
from zoo.placement.memory import Footprint, quantised_forms
from zoo.weights import DTYPES, size_in_bytes
from zoo.weights.quantising import precision_of
from zoo.weights.supply import parameters, shapes_of


def summarize(
    source: Source,
    revision: str | None = None,
    config: Source | None = None,
    device: jax.Device | None = None,
) -> dict[str, Any]:
    """Family, sizes, memory and the kernels for any `device`, as JSON values.

    Of a remote checkpoint it downloads only the headers.
    """
    plan = plan_weights(find_checkpoint(source, revision), Overrides.of(config), values=False)
    require_weights(plan.config)
    stored = plan.stored_dtype()
    state_bytes = Network(shapes_of(plan.specs, stored), plan.config, Kernels()).state_bytes
    found = verdicts("auto", plan.config, plan.specs, native_dtype(stored, device), device) if device else []
    forms = footprints(plan.config, plan.specs, stored)
    return {
        "family": family_of(plan.config).name,
        "name": plan.config.name,
        "config": dataclasses.asdict(plan.config),  # type: ignore[call-overload]
        "parameters": sum(math.prod(x.shape) for x in parameters(plan.specs).values()),
        "stored_dtype": precision_of(plan.specs, stored),
        "weight_bytes": {name: size_in_bytes(form.specs, form.dtype) for name, form in forms.items()},
        "state_bytes": state_bytes(0),
        "cache_bytes_per_token": (state_bytes(1024) - state_bytes(0)) // 1024,
        "kernels": [verdict._asdict() for verdict in found],
    }


def footprints(config: Config, specs: Any, stored: np.dtype) -> dict[str, Footprint]:
    """The model under each `dtype` and each `quantize` that it can take."""
    dtypes = [dtype for dtype in DTYPES if family_of(config).allows_float16 or dtype.name != "float16"]
    plain = {dtype.name: Footprint(config, specs, dtype) for dtype in dtypes}
    return plain | quantised_forms(Footprint(config, specs, stored))
