"""RWKV, versions 4 to 7. Axes: b batch, t time, d width, h heads, n head size."""

from dataclasses import replace

from zoo.models.family import Defaults, Family, Recurrence
from zoo.models.rwkv import trunk
from zoo.models.rwkv.config import PRESETS, RWKVConfig

__all__ = ["FAMILY", "RWKVConfig"]


def _shallow(config: RWKVConfig) -> RWKVConfig | None:
    from zoo.models.rwkv import fused

    return replace(config, layers=2, vocab_size=256, tuned_state=False) if fused.suits(config) else None


FAMILY = Family(
    name="rwkv",
    config_type=RWKVConfig,
    presets=PRESETS,
    defaults=Defaults(top_p=0.85, stop_tokens=(0,)),
    specs=trunk.specs,
    init_memory=trunk.init_memory,
    hidden=trunk.hidden,
    head=lambda params: params.head,
    fused=_shallow,
    unfoldable=lambda config: "a norm follows its embedding",
    recurrence=lambda c: None if c.version == "4" else Recurrence(c.heads, c.head_size, c.version == "7"),
)
