"""The `config.json` of a Qwen3 or Llama checkpoint. What would change the maths is read, or refused."""

from collections.abc import Mapping
from typing import Any

from zoo.errors import ZooError, explained
from zoo.models.transformer import TransformerConfig

MODEL_TYPES = ("qwen3", "llama")
_SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
}
_TRAINED_LENGTH = 8192  # Llama 3's. Only the ratios to it count.
MALFORMED = (
    "Its config.json has a missing or malformed entry",
    LookupError,
    TypeError,
    ArithmeticError,
    AttributeError,
)


def with_rope(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are set, with RoPE's among them wherever the file has those."""
    entries = dict(metadata)
    for rope in (metadata.get("rope_parameters") or {}, metadata.get("rope_scaling") or {}):
        entries |= {"rope_type": rope.get("type", entries.get("rope_type")), **rope}
    return {key: value for key, value in entries.items() if value is not None}


def check_supported(entries: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    for key, value in supported.items():
        if entries.get(key, value) != value:
            raise ZooError(f"Its config.json sets {key} to {entries[key]!r}, which is not implemented.")


def read_config(metadata: Mapping[str, Any]) -> TransformerConfig:
    """Absent keys have the defaults of `transformers`."""
    is_qwen = metadata["model_type"] == "qwen3"
    with explained(*MALFORMED):
        entries = with_rope(metadata)
        check_supported(entries, _SUPPORTED)
        for kind in set(entries.get("layer_types", ())) - {"full_attention"}:
            raise ZooError(f"Its config.json has the layer type {kind!r}, which is not implemented.")
        width, heads = entries["hidden_size"], entries["num_attention_heads"]
        return TransformerConfig(
            vocab_size=entries["vocab_size"],
            layers=entries["num_hidden_layers"],
            width=width,
            ffn_width=entries["intermediate_size"],
            heads=heads,
            kv_heads=entries.get("num_key_value_heads", heads),
            head_size=entries.get("head_dim", 128 if is_qwen else width // heads),
            context=entries.get("max_position_embeddings", 32768 if is_qwen else 2048),
            head_norm=is_qwen,
            tied=bool(entries.get("tie_word_embeddings")),
            norm_eps=entries.get("rms_norm_eps", 1e-6),
            rope_base=entries.get("rope_theta", 10_000.0),
            **_scaling(entries),
        )


def _scaling(rope: Mapping[str, Any]) -> dict[str, Any]:
    match kind := rope.get("rope_type", "default"):
        case "default":
            return {}
        case "linear":
            return {"rope_factor": rope["factor"]}
        case "llama3":
            band = (
                rope[f"{end}_freq_factor"] / rope["original_max_position_embeddings"]
                for end in ("low", "high")
            )
            return {"rope_factor": rope["factor"], "rope_band": tuple(band)}
    raise ZooError(f"Its RoPE scaling, {kind!r}, is not implemented. Only 'linear' and 'llama3' are.")


def metadata_of(c: TransformerConfig) -> dict[str, Any]:
    """The `config.json` that `read_config` reads as `c`."""
    scaling: dict[str, Any] | None = None
    if c.rope_band:
        low, high = (end * _TRAINED_LENGTH for end in c.rope_band)
        band = {
            "low_freq_factor": low,
            "high_freq_factor": high,
            "original_max_position_embeddings": _TRAINED_LENGTH,
        }
        scaling = {"rope_type": "llama3", "factor": c.rope_factor, **band}
    elif c.rope_factor != 1:
        scaling = {"rope_type": "linear", "factor": c.rope_factor}
    kind = "qwen3" if c.head_norm else "llama"
    return {
        "model_type": kind,
        "architectures": [f"{kind.title()}ForCausalLM"],
        **common_entries(c),
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_size,
        "rope_theta": c.rope_base,
        "rope_scaling": scaling,
    }


def common_entries(c: Any) -> dict[str, Any]:
    """Those that a GLM's `config.json` has too."""
    return {
        "vocab_size": c.vocab_size,
        "num_hidden_layers": c.layers,
        "hidden_size": c.width,
        "intermediate_size": c.ffn_width,
        "num_attention_heads": c.heads,
        "max_position_embeddings": c.context,
        "rms_norm_eps": c.norm_eps,
        "tie_word_embeddings": c.tied,
    }
