"""A GLM in the layout of its release."""

from typing import Any

from zoo.convert.glm.names import SCALE, stored
from zoo.convert.original import Target, Targets
from zoo.convert.transformer.config import common_entries
from zoo.models.glm import GLMConfig
from zoo.pytree import by_path

_ARCHITECTURES = {"glm5_next": "Glm5NextForConditionalGeneration"}


def targets(config: GLMConfig, specs: Any) -> Targets:
    def of(path: str, shape: tuple[int, ...]) -> list[Target]:
        if path.endswith(".scales"):
            return [
                Target(x.name + SCALE, x.shape)
                for x in stored(config, path.replace(".scales", ".values"), shape)
            ]
        return [Target(x.name, x.shape, len(x.shape) == 3) for x in stored(config, path, shape)]

    return {path: of(path, spec.shape) for path, spec in by_path(specs).items()}


def metadata(c: GLMConfig, fp8_block: tuple[int, int] | None) -> dict[str, Any]:
    """The `config.json` that `read_config` reads as `c`."""
    text = common_entries(c) | _mixers(c) | _experts(c) | {"pad_token_id": None}
    whole = {
        "model_type": c.name,
        "architectures": [_ARCHITECTURES.get(c.name, c.name.title().replace("_", "") + "ForCausalLM")],
        **({"text_config": text, "tie_word_embeddings": c.tied} if c.name == "glm5_next" else text),
    }
    fp8 = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": fp8_block,
    }
    return whole | ({"quantization_config": fp8} if fp8_block else {})


def _mixers(c: GLMConfig) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": c.rope_base}
    if not c.latent:
        return {
            "num_key_value_heads": c.kv_heads,
            "head_dim": c.head_size,
            "attention_bias": c.bias,
            "use_qk_norm": c.head_norm,
            "rope_parameters": rope | {"partial_rotary_factor": c.rope_size / c.head_size},
        }
    entries: dict[str, Any] = {
        "num_key_value_heads": c.heads,
        "q_lora_rank": c.latent.query_rank,
        "kv_lora_rank": c.latent.rank,
        "qk_nope_head_dim": c.latent.key_size,
        "qk_rope_head_dim": c.rope_size,
        "v_head_dim": c.latent.value_size,
        "rope_interleave": c.rope_adjacent,
        "rope_parameters": rope,
    }
    if c.index:
        entries |= {
            "index_n_heads": c.index.heads,
            "index_head_dim": c.index.size,
            "index_topk": c.index.tokens,
        }
        entries["indexer_types"] = ["shared" if mixer == "shared" else "full" for mixer in c.mixers]
    if c.index and c.delta and c.streams:
        entries |= {
            "layer_types": [
                "linear_attention" if x == "delta" else "deepseek_sparse_attention" for x in c.mixers
            ],
            "index_kpool": c.index.pool,
            "swiglu_limit": c.swiglu_limit,
            "linear_num_heads": c.delta.heads,
            "linear_head_dim": c.delta.size,
            "linear_conv_kernel_dim": c.delta.taps,
            "linear_lower_bound": -c.delta.fastest_decay,
            "hc_mult": c.streams.count,
            "hc_sinkhorn_iters": c.streams.rounds,
            "hc_eps": c.streams.eps,
        }
    return entries


def _experts(c: GLMConfig) -> dict[str, Any]:
    layers = {
        "first_k_dense_replace": (*c.routed, True).index(True),
        "mlp_layer_types": ["sparse" if routed else "dense" for routed in c.routed],
        "num_nextn_predict_layers": int(c.drafts),
    }
    if not (e := c.experts):
        return {} if c.name in ("glm", "glm4") else layers
    return layers | {
        "n_routed_experts": e.count,
        "num_experts_per_tok": e.active,
        "moe_intermediate_size": e.width,
        "n_shared_experts": e.shared_width // e.width,
        "routed_scaling_factor": e.scale,
        "norm_topk_prob": e.normalised,
        "n_group": 1,
        "topk_group": 1,
    }
