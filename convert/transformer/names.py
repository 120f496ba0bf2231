"""Where each of a transformer's parameters lies in a checkpoint, or for a gate in `exit_gate.pt`."""

from zoo.models.alodlm import ALoDLMConfig
from zoo.models.transformer import TransformerConfig

_OUTSIDE_LAYERS = {
    "embedding.values": "model.embed_tokens.weight",
    "final_norm.scale": "model.norm.weight",
    "head.values": "lm_head.weight",
    "gate.weight": "net.weight",
    "gate.bias": "net.bias",
    "gate.depth_bias": "depth_bias",
}
_IN_LAYERS = {
    "attention_norm.scale": "input_layernorm",
    "attention.query.values": "self_attn.q_proj",
    "attention.key.values": "self_attn.k_proj",
    "attention.value.values": "self_attn.v_proj",
    "attention.output.values": "self_attn.o_proj",
    "attention.query_norm.scale": "self_attn.q_norm",
    "attention.key_norm.scale": "self_attn.k_norm",
    "ffn_norm.scale": "post_attention_layernorm",
    "ffn.gate.values": "mlp.gate_proj",
    "ffn.up.values": "mlp.up_proj",
    "ffn.down.values": "mlp.down_proj",
}


def first_layers(config: TransformerConfig) -> dict[str, int]:
    """Of the stacks that do not begin the model."""
    return {"core": config.loop_start, "coda": config.loop_end} if isinstance(config, ALoDLMConfig) else {}


def sources(
    config: TransformerConfig, path: str, shape: tuple[int, ...]
) -> list[tuple[str, tuple[int, ...]]]:
    """The names and shapes of the tensors that fill the parameter at `path`, in order."""
    if path in _OUTSIDE_LAYERS:
        return [(_OUTSIDE_LAYERS[path], (1, *shape) if path == "gate.weight" else shape)]
    stack, _, inside = path.partition(".")
    first = first_layers(config).get(stack, 0)
    return [(f"model.layers.{first + i}.{_IN_LAYERS[inside]}.weight", shape[1:]) for i in range(shape[0])]
