"""Where each of a GLM's parameters lies in a released checkpoint."""

from collections.abc import Iterator
from typing import NamedTuple

from zoo.models.glm import GLMConfig
from zoo.models.glm.params import layers_with

SCALE = "_scale_inv"  # The suffix of an FP8 matrix's scales. Despite its name, they multiply.
_OUTSIDE_LAYERS = {
    "embedding.values": "{model}embed_tokens.weight",
    "final_norm.scale": "{model}norm.weight",
    "head.values": "lm_head.weight",
    "draft.token_norm.scale": "{draft}enorm.weight",
    "draft.hidden_norm.scale": "{draft}hnorm.weight",
    "draft.join.values": "{draft}eh_proj.weight",
    "draft.final_norm.scale": "{draft}shared_head.norm.weight",
}
_FOLDERS = {
    **dict.fromkeys(("attention", "latent", "delta"), "self_attn."),
    **dict.fromkeys(("dense", "experts"), "mlp."),
    "indexer": "self_attn.indexer.",
}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
_SWIGLU = {part: f"{part}_proj" for part in ("gate", "up", "down")}
# Matrices and norms, whose names end in `.weight`.
_MODULES = {
    "mixer_site": {"norm": "input_layernorm", "output_norm": "post_self_attn_layernorm"},
    "ffn_site": {"norm": "post_attention_layernorm", "output_norm": "post_mlp_layernorm"},
    "attention": {**_PROJECTIONS, "query_norm": "q_norm", "key_norm": "k_norm"},
    "latent": {
        "query_down": "q_a_proj",
        "query_norm": "q_a_layernorm",
        "query_up": "q_b_proj",
        "down": "kv_a_proj_with_mqa",
        "norm": "kv_a_layernorm",
        "up": "kv_b_proj",
        "output": "o_proj",
    },
    "indexer": {"query": "wq_b", "head_weights": "weights_proj", "key": "wk", "key_norm": "k_norm"},
    "delta": {
        **_PROJECTIONS,
        "decay.down": "f_a_proj",
        "decay.up": "f_b_proj",
        "gate.down": "g_a_proj",
        "gate.up": "g_b_proj",
        "rate": "b_proj",
        "norm": "o_norm",
    },
    "dense": _SWIGLU,
    "experts": {
        **{f"routed.{part}": f"experts.{{}}.{name}" for part, name in _SWIGLU.items()},
        **{f"shared.{part}": f"shared_experts.{name}" for part, name in _SWIGLU.items()},
    },
}
_OTHERS = {
    **{
        f"{site}.connections.{ours}": f"hc_{place}_{theirs}"
        for site, place in (("mixer_site", "attn"), ("ffn_site", "ffn"))
        for ours, theirs in (("weight", "fn"), ("bias", "base"), ("scale", "scale"))
    },
    **{f"attention.{part}_bias": f"{name}.bias" for part, name in _PROJECTIONS.items()},
    "indexer.key_norm.bias": "k_norm.bias",
    "indexer.gate.values": "index_kpool_compress_gate",
    "indexer.gate_bias": "index_kpool_compress_ape",
    "delta.taps": "{}_conv1d.weight",
    "delta.decay_bias": "dt_bias",
    "delta.log_decay_scale": "A_log",
    "experts.router": "gate.weight",
    "experts.router_bias": "gate.e_score_correction_bias",
}


class Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    half: int | None = None
    """Which half of its rows, if two matrices share it."""


def prefixes(c: GLMConfig) -> dict[str, str]:
    model = "model.language_model." if c.name == "glm5_next" else "model."
    return {"model": model, "draft": f"{model}layers.{c.layers}."}


def stored(c: GLMConfig, path: str, shape: tuple[int, ...]) -> Iterator[Stored]:
    """The tensors that fill the parameter at `path`, in order."""
    if path in _OUTSIDE_LAYERS:
        yield Stored(_OUTSIDE_LAYERS[path].format(**prefixes(c)), shape)
        return
    owner, _, inside = path.partition("layers.")
    part, _, rest = inside.partition(".")
    name = _OTHERS.get(inside) or _MODULES[part][rest.rpartition(".")[0]] + ".weight"
    for layer in [c.layers] if owner else layers_with(part, c.kinds):
        folder = f"{prefixes(c)['model']}layers.{layer}.{_FOLDERS.get(part, '')}"
        if inside == "delta.taps":
            yield from (Stored(folder + name.format(x), (shape[3], 1, shape[2])) for x in "qkv")
        elif "{}" in name:
            yield from (Stored(folder + name.format(expert), shape[2:]) for expert in range(shape[1]))
        elif c.name in ("glm", "glm4") and inside in ("dense.gate.values", "dense.up.values"):
            yield Stored(folder + "gate_up_proj.weight", (2 * shape[1], shape[2]), int("up" in rest))
        else:
            yield Stored(folder + name, shape[1:])
