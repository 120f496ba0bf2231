"""Dense transformers: Qwen3 and Llama. Axes: b batch, t time, d width, h heads, k head size."""

from zoo.models.family import Defaults, Family, Heads
from zoo.models.transformer import trunk
from zoo.models.transformer.config import PRESETS, TransformerConfig

__all__ = ["FAMILY", "TransformerConfig"]

FAMILY = Family(
    name="transformer",
    config_type=TransformerConfig,
    presets=PRESETS,
    defaults=Defaults(temperature=0.0),
    specs=trunk.specs,
    init_memory=trunk.init_memory,
    hidden=trunk.hidden,
    head=lambda params: params.head or params.embedding,
    heads=lambda c: Heads(c.heads, c.kv_heads, c.head_size),
    tempers_first=True,
)
