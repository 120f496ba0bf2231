"""The two files that make a Qwen3 checkpoint an ALoDLM."""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from zoo.convert.checkpoint import Checkpoint
from zoo.errors import ZooError
from zoo.models.alodlm import ALoDLMConfig
from zoo.models.transformer import TransformerConfig

LOOP_FILE, GATE_FILE = "alodlm_config.json", "exit_gate.pt"
_BASE_KEYS = [field.name for field in dataclasses.fields(TransformerConfig)]
_KEPT_KEYS = [field.name for field in dataclasses.fields(ALoDLMConfig) if field.name not in _BASE_KEYS]
_ENGINE_KEYS: dict[str, tuple[str, Any]] = {  # They steer the original's engine, and not the maths.
    "gradient_checkpointing": ("true or false", lambda x: x in (True, False)),
    "gradient_checkpointing_stride": ("a whole number from 1", lambda x: type(x) is int and x >= 1),
    "attention_backend": ("sdpa, magi or magi-fa4", lambda x: x in ("sdpa", "magi", "magi-fa4")),
    "compile_layers": ("true or false", lambda x: x in (True, False)),
}
LOOP_KEYS = (*_KEPT_KEYS, *_ENGINE_KEYS)


def loop_entries(checkpoint: Checkpoint, given: Mapping[str, Any], replaces: bool) -> dict[str, Any] | None:
    """The entries of `alodlm_config.json` under those `given`, or `None` if this is no ALoDLM."""
    has_gate = GATE_FILE in checkpoint.beside
    has_loop = bool(LOOP_FILE in checkpoint.beside or given or replaces)
    if has_gate and not has_loop:
        raise ZooError(
            f"It has {GATE_FILE}, so it is an ALoDLM, but {LOOP_FILE} is missing. Copy that file from the "
            "release, or give its keys with config= or --model-config."
        )
    if has_loop and not has_gate:
        raise ZooError(
            f"It is configured as an ALoDLM, but {GATE_FILE} is missing. Copy that file from the release "
            "or the training checkpoint into the same folder."
        )
    return {**({} if replaces else checkpoint.json(LOOP_FILE)), **given} if has_gate else None


def overridden(saved: ALoDLMConfig, given: Mapping[str, Any], replaces: bool) -> ALoDLMConfig:
    """The config of a saved model, whose layers are already stacked as prelude, core and coda."""
    config = looped(saved, {**{key: getattr(saved, key) for key in _KEPT_KEYS if not replaces}, **given})
    if (config.loop_start, config.loop_end) != (saved.loop_start, saved.loop_end):
        raise ZooError(
            f"It was saved with loop_start {saved.loop_start} and loop_end {saved.loop_end}, which cannot "
            "change. Load the original checkpoint to loop other layers."
        )
    return config


def looped(base: TransformerConfig, entries: Mapping[str, Any]) -> ALoDLMConfig:
    if not base.head_norm:
        raise ZooError("An ALoDLM's model_type must be 'qwen3'.")
    for key in entries.keys() - set(LOOP_KEYS):
        raise ZooError(f"{key!r} is an unknown key of {LOOP_FILE}. It has: {', '.join(LOOP_KEYS)}.")
    for key, (what, is_valid) in _ENGINE_KEYS.items():
        if key in entries and not is_valid(entries[key]):
            raise ZooError(f"{key} must be {what}, not {reprlib.repr(entries[key])}.")
    kept = {key: entries[key] for key in _KEPT_KEYS if key in entries}
    return ALoDLMConfig(**{key: getattr(base, key) for key in _BASE_KEYS}, **kept)


def loop_metadata(config: ALoDLMConfig) -> dict[str, Any]:
    """Its `alodlm_config.json`."""
    return {key: getattr(config, key) for key in _KEPT_KEYS}
