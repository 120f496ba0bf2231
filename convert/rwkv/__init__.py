"""RWKV checkpoints and state-tuning files, in any published layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from zoo.convert.containers import Tensor
from zoo.convert.plan import Plan, refuse_leftovers, take
from zoo.convert.rwkv import names
from zoo.convert.rwkv.layouts import canonical, supported
from zoo.convert.rwkv.lora import Lora, merged
from zoo.convert.rwkv.sizes import read_config
from zoo.errors import ZooError
from zoo.models.rwkv import FAMILY, RWKVConfig
from zoo.pytree import by_path

MODEL_TYPES = ("rwkv", "rwkv4", "rwkv5", "rwkv6", "rwkv7")


def check_metadata(metadata: Mapping[str, Any]) -> None:
    """Refuse what `config.json` alone shows to be unsupported, before any weights are downloaded."""
    if metadata.get("attn") is not None:
        raise ZooError(
            "Its config has `attn`, so it is a hybrid with softmax attention, which is not supported."
        )


def plan(stored: Mapping[str, Tensor], lora: Lora | None = None) -> Plan:
    tensors = supported(merged(stored, lora)) if lora else canonical(stored)
    if is_tuned_state(tensors):
        raise ZooError("It is a state-tuning file, not a model. Use zoo.load_state(path, model), or --state.")
    config = read_config(tensors)
    unused = names.UNUSED_IN_V7 if config.version == "7" else []
    tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
    specs = FAMILY.specs(config)
    parts = {
        path: [
            None if name in unused else take(tensors, name, shape, exact=spec.is_matrix)
            for name, shape in names.sources(config, path, spec.shape)
        ]
        for path, spec in by_path(specs).items()
    }
    refuse_leftovers(tensors, config)
    return Plan(config, specs, parts)


def is_tuned_state(tensors: Mapping[str, Tensor]) -> bool:
    return bool(tensors) and all(name.endswith(".time_state") for name in tensors)


def tuned_memory(stored: Mapping[str, Tensor], config: Any, empty: Any) -> Any:
    """The memory that a state-tuning file stands for."""
    if not isinstance(config, RWKVConfig) or config.version == "4":
        raise ZooError(f"State-tuning files are for RWKV-5 and later, and this model is {config.name}.")
    tensors = canonical(stored)
    parts = [take(tensors, f"blocks.{i}.att.time_state", config.state_shape) for i in range(config.layers)]
    refuse_leftovers(tensors, config)
    return empty._replace(wkv=np.stack([part.view().astype(np.float32) for part in parts])[:, None])
