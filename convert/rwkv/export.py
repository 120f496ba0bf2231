"""RWKV in BlinkDL's layout, and RWKV-4 in that of `transformers`."""

import re
from typing import Any

from zoo.convert.original import Target, Targets
from zoo.convert.rwkv import names
from zoo.convert.rwkv.layouts import STORED_IN_OUT
from zoo.models.rwkv import RWKVConfig
from zoo.pytree import by_path

_TO_TRANSFORMERS = {
    r"^emb\.": "embeddings.",
    r"\.ln0\.": ".pre_ln.",
    r"\.att\.": ".attention.",
    r"\.ffn\.": ".feed_forward.",
    r"_mix_k$": "_mix_key",
    r"_mix_v$": "_mix_value",
    r"_mix_r$": "_mix_receptance",
    r"^(?!head)": "rwkv.",
}


def targets(config: RWKVConfig, specs: Any) -> Targets:
    def target(name: str, shape: tuple[int, ...]) -> Target:
        if STORED_IN_OUT.search(name):
            shape = *shape[:-2], shape[-1], shape[-2]
        elif re.search(r"\.(time_m|x_|[wav]0|k_[ka])", name) or (config.version, name[-6:]) == (
            "6",
            "_decay",
        ):
            shape = 1, 1, config.width
        elif re.search(r"\.time_(decay|first|faaaa)", name) and shape[1:] == (1,):
            shape = shape[:1]
        return Target(None if name in names.UNUSED_IN_V7 else name, shape, bool(STORED_IN_OUT.search(name)))

    return {
        path: [target(*source) for source in names.sources(config, path, spec.shape)]
        for path, spec in by_path(specs).items()
    }


def for_transformers(blinkdl: Targets) -> Targets:
    def renamed(name: Any) -> Any:
        for pattern, replacement in _TO_TRANSFORMERS.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {path: [x._replace(name=renamed(x.name)) for x in found] for path, found in blinkdl.items()}


def metadata(config: RWKVConfig) -> dict[str, Any]:
    """RWKV-4's `config.json`."""
    return {
        "model_type": "rwkv",
        "architectures": ["RwkvForCausalLM"],
        "vocab_size": config.vocab_size,
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "attention_hidden_size": config.width,
        "intermediate_size": config.ffn_width,
        "tie_word_embeddings": False,
    }
