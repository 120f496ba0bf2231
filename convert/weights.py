"""Handing a checkpoint to the reader for its layout."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from zoo.convert import glm, native, rwkv, transformer
from zoo.convert.checkpoint import Checkpoint
from zoo.convert.overrides import Overrides
from zoo.convert.plan import Plan
from zoo.convert.rwkv.lora import Lora
from zoo.convert.transformer import looping
from zoo.convert.transformer.config import MODEL_TYPES, read_config
from zoo.errors import ZooError
from zoo.models.alodlm import ALoDLMConfig
from zoo.models.glm import GLMConfig

_STRAYS = {
    "embedding.values": "It is part of a saved model. Load its folder, with the config.json.",
    "model.embed_tokens.weight": "It is a transformer's weights. Load their folder, with the config.json.",
    "fingerprint": "It is a saved state, not a model. Use zoo.load_state(path, model), or --state.",
}


def plan_weights(
    checkpoint: Checkpoint, overrides: Overrides, *, values: bool = True, lora: Lora | None = None
) -> Plan:
    """Check the tensors' names and shapes. Without `values`, remote weights are not downloaded."""
    metadata = checkpoint.json("config.json")
    with about(checkpoint.label):
        config = _declared(checkpoint, metadata, overrides)
        if lora and config:
            raise ZooError("A LoRA merges only into an RWKV checkpoint in its original layout.")
    tensors = checkpoint.tensors(values=values)
    if native.is_native(metadata):
        with about(checkpoint.label):
            return native.plan(config, metadata, tensors)
    gate = checkpoint.place.container(looping.GATE_FILE).tensors if isinstance(config, ALoDLMConfig) else {}
    with about(checkpoint.label):
        if isinstance(config, GLMConfig):
            plan = glm.plan(config, tensors, glm.fp8_block(metadata))
        elif config:
            plan = transformer.plan(config, tensors, gate)
        else:
            for name in _STRAYS.keys() & tensors.keys():
                raise ZooError(_STRAYS[name])
            plan = rwkv.plan(tensors, lora)
    used = {part.name for parts in plan.parts.values() for part in parts if part}
    return dataclasses.replace(
        plan, skipped=[x.name for x in tensors.values() if x.name not in used and ".lora_" not in x.name]
    )


def _declared(checkpoint: Checkpoint, metadata: dict[str, Any], overrides: Overrides) -> Any:
    """The config, from the small files alone. RWKV's is `None`: it is read from the tensors."""
    kind, config = metadata.get("model_type", "rwkv"), None
    if native.is_native(metadata):
        config = native.read_config(metadata)
        if isinstance(config, ALoDLMConfig):
            config = looping.overridden(config, overrides.loop, overrides.replaces_loop)
    elif kind in MODEL_TYPES:
        config = read_config(metadata)
        if (entries := looping.loop_entries(checkpoint, overrides.loop, overrides.replaces_loop)) is not None:
            config = looping.looped(config, entries)
    elif kind in glm.MODEL_TYPES:
        glm.fp8_block(metadata)  # Refuse another quantisation before its weights are downloaded.
        config = glm.read_config(metadata)
    elif kind in rwkv.MODEL_TYPES:
        rwkv.check_metadata(metadata)
    else:
        supported = ", ".join(MODEL_TYPES + glm.MODEL_TYPES + rwkv.MODEL_TYPES)
        raise ZooError(f"Its model_type is {kind!r}. Supported: {supported}.")

    if (overrides.loop or overrides.replaces_loop) and not isinstance(config, ALoDLMConfig):
        raise ZooError("config has ALoDLM's keys, and this is not an ALoDLM's folder.")
    if overrides.max_model_len is None:
        return config
    if config is None or config.context is None:
        raise ZooError("max_model_len cannot apply: RWKV has no limit on its context.")
    return dataclasses.replace(config, context=min(config.context, overrides.max_model_len))


@contextmanager
def about(label: str) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except ZooError as error:
        raise ZooError(f"Cannot load {label}. {error}") from error
