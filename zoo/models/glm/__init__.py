"""GLM, from GLM-4 to GLM-5.3-Flash. Axes: b batch, t time, d width, s streams, h heads, k head size."""

from zoo.models.family import Defaults, Drafting, Family, Heads, Recurrence
from zoo.models.glm import memory, params, trunk
from zoo.models.glm.config import GLMConfig
from zoo.models.glm.presets import PRESETS

__all__ = ["FAMILY", "GLMConfig"]

FAMILY = Family(
    name="glm",
    config_type=GLMConfig,
    presets=PRESETS,
    defaults=Defaults(top_p=0.95),
    specs=params.specs,
    init_memory=memory.empty,
    hidden=trunk.hidden,
    head=lambda params: params.head or params.embedding,
    recurrence=lambda c: Recurrence(c.delta.heads, c.delta.size, True) if c.delta else None,
    heads=lambda c: None if c.latent else Heads(c.heads, c.kv_heads, c.head_size),
    drafting=lambda c: Drafting(trunk.draft, trunk.verify, memory.keep) if c.drafts else None,
    streams=lambda c: c.streams.count if c.streams else 1,
    unfoldable=lambda c: "a norm follows each sublayer's output" if c.output_norms else None,
    untrained=("draft.", "layers.indexer."),
    allows_float16=False,
    tempers_first=True,
)
