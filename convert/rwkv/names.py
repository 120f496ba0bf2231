"""The name table: each parameter's path, and the BlinkDL tensors that are stacked to make it."""

from zoo.models.rwkv import RWKVConfig

Table = dict[str, list[str]]


def _norm(path: str, name: str) -> Table:
    return {f"{path}.scale": [f"{name}.weight"], f"{path}.bias": [f"{name}.bias"]}


def _matrices(path: str, name: str, *which: str) -> Table:
    return {f"{path}.{matrix}.values": [f"{name}.{matrix}.weight"] for matrix in which}


def _low_rank(path: str, name: str) -> Table:
    return {f"{path}.down.values": [f"{name}1"], f"{path}.up.values": [f"{name}2"]}


def _letters(prefix: str, letters: str) -> list[str]:
    return [prefix + letter for letter in letters]


OUTSIDE_LAYERS: Table = {
    "embedding.values": ["emb.weight"],
    **_norm("embedding_norm", "blocks.0.ln0"),
    **_norm("final_norm", "ln_out"),
    "head.values": ["head.weight"],
}

_EVERY_LAYER: Table = {
    **_norm("time_norm", "ln1"),
    **_norm("channel_norm", "ln2"),
    **_norm("time.norm", "att.ln_x"),
    **_matrices("time", "att", "receptance", "key", "value", "gate", "output"),
    **_matrices("channel", "ffn", "receptance", "key", "value"),
}

_V4: Table = {
    "time.mix": _letters("att.time_mix_", "rkv"),
    "time.decay": ["att.time_decay"],
    "time.bonus": ["att.time_first"],
    "channel.mix": _letters("ffn.time_mix_", "kr"),
}

_V6: Table = {
    "time.mix": _letters("att.time_maa_", "wkvrg"),
    "time.decay": ["att.time_decay"],
    "time.bonus": ["att.time_faaaa"],
    "time.dynamics.mix": ["att.time_maa_x"],
    "time.dynamics.mix_down.values": ["att.time_maa_w1"],
    "time.dynamics.mix_up.values": ["att.time_maa_w2"],
    **_low_rank("time.dynamics.decay", "att.time_decay_w"),
    "channel.mix": _letters("ffn.time_maa_", "kr"),
}

_V7: Table = {
    "time.mix": _letters("att.x_", "rwkvag"),
    **_low_rank("time.decay", "att.w"),
    **_low_rank("time.rate", "att.a"),
    **_low_rank("time.residual", "att.v"),
    **_low_rank("time.gate", "att.g"),
    "time.decay_bias": ["att.w0"],
    "time.rate_bias": ["att.a0"],
    "time.residual_bias": ["att.v0"],
    "time.removal_scale": ["att.k_k"],
    "time.rate_share": ["att.k_a"],
    "time.bonus": ["att.r_k"],
    "channel.mix": ["ffn.x_k"],
}

UNUSED_IN_V7 = _letters("blocks.0.att.v", "012")
"""Some files have these and some do not."""


def in_layers(config: RWKVConfig) -> Table:
    """The table for one layer, whose names follow `blocks.<i>.`. It may name more than a version has."""
    v5 = _V4 | {
        "time.mix": _letters("att.time_mix_", "kvr" if config.version == "5.0" else "kvrg"),
        "time.bonus": ["att.time_first" if config.log_bonus else "att.time_faaaa"],
    }
    table = _EVERY_LAYER | {"4": _V4, "6": _V6, "7": _V7}.get(config.version, v5)
    return {f"blocks.{path}": names for path, names in table.items()} | {"tuned_state": ["att.time_state"]}


def sources(config: RWKVConfig, path: str, shape: tuple[int, ...]) -> list[tuple[str, tuple[int, ...]]]:
    """The tensors that fill the parameter at `path`, in order, and their shapes as it holds them."""
    if path in OUTSIDE_LAYERS:
        return [(name, shape) for name in OUTSIDE_LAYERS[path]]
    each = in_layers(config)[path]
    return [
        (f"blocks.{i}.{name}", shape[1 if len(each) == 1 else 2 :])
        for i in range(config.layers)
        for name in each
    ]
