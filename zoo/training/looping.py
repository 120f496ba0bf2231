"""Turning a Qwen3 into an ALoDLM that has yet to be trained."""

from dataclasses import replace
from typing import Any

from zoo.convert.transformer.looping import looped
from zoo.errors import ZooError
from zoo.model import Model
from zoo.models import family_of
from zoo.models.alodlm.making import looped_params
from zoo.models.state import fingerprint_of
from zoo.models.transformer import TransformerConfig
from zoo.weights.offloaded import offloaded_in


def as_alodlm(model: Model, **loop: Any) -> Model:
    """`model`'s weights with a new gate. `loop` has keys of `alodlm_config.json`, such as `loop_start`."""
    dense = getattr(model, "config", None)
    if type(dense) is not TransformerConfig or not dense.head_norm:
        raise ZooError(f"Only a plain Qwen3 can become an ALoDLM, and this is {model!r}.")
    if offloaded_in(model.params):
        raise ZooError("An offloaded model cannot become an ALoDLM. Load it without max_device_memory.")
    model, config = model.merge(), looped(replace(dense, tied=False), loop)
    return model.replace(
        config=config,
        params=looped_params(config, model.params),
        defaults=replace(family_of(config).defaults, stop_tokens=model.defaults.stop_tokens),
        fingerprint=fingerprint_of(model.fingerprint, config.loop_start, config.loop_end, config.max_depth),
    )
