"""Every published RWKV layout, renamed to BlinkDL's, and the variants that must not load."""

import re
from collections.abc import Mapping

from zoo.convert.containers import Tensor
from zoo.errors import ZooError

# Applied in order. The layouts' names do not collide, so there is no need to tell them apart.
_RENAMES = (
    (r"^(_forward_module\.|module\.|_orig_mod\.)*(rwkv7?\.|model\.)?", ""),
    # transformers, and the RWKV organisation's repositories.
    (r"^embeddings\.", "emb."),
    (r"\.pre_ln\.", ".ln0."),
    (r"\.(attention|attn)\.", ".att."),
    (r"\.feed_forward\.", ".ffn."),
    (r"\.time_mix_([kvrg])(ey|alue|eceptance|ate)$", r".time_mix_\1"),
    # flash-linear-attention.
    (r"^layers\.", "blocks."),
    (r"^norm\.", "ln_out."),
    (r"^lm_head\.", "head."),
    (r"\.pre_norm\.", ".ln0."),
    (r"\.attn_norm\.", ".ln1."),
    (r"\.ffn_norm\.", ".ln2."),
    (r"\.r_proj\.", ".receptance."),
    (r"\.k_proj\.", ".key."),
    (r"\.v_proj\.", ".value."),
    (r"\.o_proj\.", ".output."),
    (r"\.g_norm\.", ".ln_x."),
    (r"\.([wavg])_lora\.lora\.0\.weight$", r".\g<1>1"),
    (r"\.([wavg])_lora\.lora\.2\.weight$", r".\g<1>2"),
    (r"\.([wavg])_lora\.lora\.2\.bias$", r".\g<1>0"),
)
STORED_IN_OUT = re.compile(r"\.([wavg][12]|time_maa_w[12]|time_decay_w[12])$")

_VARIANTS = (
    (
        r"^_(strategy|version|rescale_layer)$",
        "a file already converted by the rwkv package; load the original",
    ),
    (r"\.qkv\.", "RWKV-7b (DeepEmbed attention), which is not supported"),
    (r"\.ffn\.(s_emb|s[012]$)", "RWKV-7a (DeepEmbed), which is not supported"),
    (r"\.ffn\.enn\.|rosa", "an RWKV-8 preview, which is not supported"),
    (r"tiny_[qkv]|ffnPre|pos_emb|head_[qk]\.", "an RWKV-4 experiment, which is not supported"),
    (
        r"\.lora_[AB]",
        "a LoRA fine-tune; merge it with python -m zoo.convert BASE OUT --lora FILE --lora-alpha A",
    ),
    (r"^blocks\.\d+\.att\.q_proj\.", "a hybrid with softmax attention, which is not supported"),
)


def canonical(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return supported(renamed(tensors))


def renamed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under BlinkDL's names, with every matrix `[out, in]`."""
    found: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        in_out = STORED_IN_OUT.search(name)
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name, count=1)
        entries = {name: tensor.transposed() if in_out else tensor}
        if name.endswith(".att.x_x") and tensor.shape[:1] == (6,):  # Early fla files stack the mixes.
            entries = {name[:-1] + letter: tensor.row(i) for i, letter in enumerate("rwkvag")}
        if twice := entries.keys() & found.keys():
            raise ZooError(f"The tensors {found[min(twice)].name} and {tensor.name} are the same parameter.")
        found |= entries
    return found


def supported(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for pattern, what in _VARIANTS:
        for name in filter(re.compile(pattern).search, tensors):
            raise ZooError(f"It has {tensors[name].name}, so it is {what}.")
    return tensors
