"""ALoDLM: a Qwen3 that fills a window of masked slots, looping some of its layers (arXiv 2610.04198)."""

from zoo.models.alodlm import trunk
from zoo.models.alodlm.config import PRESETS, ALoDLMConfig
from zoo.models.alodlm.objective import Noise, objective
from zoo.models.family import Defaults, Family, Heads

__all__ = ["FAMILY", "ALoDLMConfig"]

FAMILY = Family(
    name="alodlm",
    config_type=ALoDLMConfig,
    presets=PRESETS,
    defaults=Defaults(temperature=0.0, max_new_tokens=4096, thinking=False),
    specs=trunk.specs,
    init_memory=trunk.init_memory,
    hidden=trunk.hidden,
    head=lambda params: params.head,
    heads=lambda c: Heads(c.heads, c.kv_heads, c.head_size),
    unfoldable=lambda config: "a norm lies between its passes",
    objective=lambda c, params, batch, key, *rest: objective(
        c, params, batch, Noise.drawn(c, batch, key), *rest
    ),
    always_trained=("gate.",),
    decoding="looped",
)
