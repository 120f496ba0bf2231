import json
import re

import jax
import numpy as np
import pytest

import zoo
from tests.support import RWKV, assert_close, expected, load, tensors, write


def as_hub(weights):
    def rename(name):
        for old, new in [
            ("emb.", "embeddings."),
            ("ln0", "pre_ln"),
            (".att.", ".attention."),
            (".ffn.", ".feed_forward."),
        ]:
            name = name.replace(old, new)
        words = {"k": "key", "v": "value", "r": "receptance", "g": "gate"}
        name = re.sub(r"time_mix_(.)$", lambda m: "time_mix_" + words[m[1]], name)
        return name if name == "head.weight" else "rwkv." + name

    return {rename(name): x for name, x in weights.items()}


def as_fla(weights):
    out = {"model.embeddings.weight": weights["emb.weight"], "lm_head.weight": weights["head.weight"]}
    out |= {f"model.norm.{part}": weights[f"ln_out.{part}"] for part in ("weight", "bias")}
    modules = {"ln0": "pre_norm", "ln1": "attn_norm", "ln2": "ffn_norm", "att.ln_x": "attn.g_norm"}
    modules |= {f"att.{name}": f"attn.{name[0]}_proj" for name in ("receptance", "key", "value", "output")}
    for key, x in weights.items():
        if not key.startswith("blocks") or re.fullmatch(r"blocks.0.att.v\d", key):
            continue
        _, layer, name = key.split(".", 2)
        module, _, part = name.rpartition(".")
        if re.fullmatch(r"[wavg]\d", part):
            name = f"attn.{part[0]}_lora.lora." + ["2.bias", "0.weight", "2.weight"][int(part[1])]
            x = x.ravel() if part[1] == "0" else x.T
        else:
            name = f"{modules.get(module, module.replace('att', 'attn'))}.{part}"
            x = x.ravel() if part in ("k_k", "k_a") or name == "ffn.x_k" else x
        out[f"model.layers.{layer}.{name}"] = x
    return out


def as_early_fla(weights):
    out = as_fla(weights)
    for prefix in (f"model.layers.{i}.attn.x_" for i in range(3)):
        out[prefix + "x"] = np.stack([out.pop(prefix + c).ravel() for c in "rwkvag"])
    return out


def prefixed(prefix, head=False):
    return lambda weights: {
        (n if n == "head.weight" and not head else prefix + n): x for n, x in weights.items()
    }


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, as_hub) for name in ("v4-random", "v5_1-random", "v5_2-random", "v6-random", "v7-random")),
        ("v7-random", as_fla),
        ("v7-random", as_early_fla),
        ("v7-random", prefixed("rwkv7.")),
        ("v6-random", prefixed("_forward_module.", head=True)),
    ],
)
def test_every_layout_gives_the_same_model(name, layout, tmp_path):
    write(layout(tensors(name)), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "rwkv7", "num_heads": 32, "attn": None}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "top_p": 0.3}))
    model, want = zoo.load(tmp_path, dtype="float32"), expected(name)
    assert_close(model.forward(want["tokens"][None])[0][0], want["logits"])
    assert model.fingerprint == load(name, "bfloat16").fingerprint
    assert (model.defaults.stop_tokens, model.defaults.top_p) == ((0,), 0.3)


def test_shards_that_transformers_wrote():
    want = expected("transformers")
    assert_close(zoo.load(RWKV / "transformers").forward(want["tokens"][None])[0][0], want["logits"])


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("blocks.0.ffn.s_emb.weight", "RWKV-7a"),
        ("blocks.0.qkv.qq.weight", "RWKV-7b"),
        ("blocks.0.ffn.enn.weight", "RWKV-8"),
        ("blocks.0.rosa.emb", "RWKV-8"),
        ("blocks.0.tiny_q.weight", "RWKV-4 experiment"),
        ("blocks.0.att.key.lora_A", "LoRA"),
        ("_strategy", "already converted"),
        ("blocks.1.att.surprise", "Unknown tensors"),
        ("rwkv.emb.weight", "same parameter"),
    ],
)
def test_a_tensor_that_nothing_reads_is_named(extra, message, tmp_path):
    with pytest.raises(zoo.ZooError, match=message) as error:
        zoo.load(write(tensors("v7-random") | {extra: np.ones(3)}, tmp_path / "m.safetensors"))
    assert extra in str(error.value)


@pytest.mark.parametrize("name", ["v4-random", "v5_2-random", "v6-random", "v7-random"])
def test_any_missing_or_misshapen_tensor_is_named(name, tmp_path):
    weights = tensors(name)
    for key in [key for key in weights if not re.match(r"blocks\.(2|0\.att\.v\d)", key)]:
        without = {k: x for k, x in weights.items() if k != key}
        grown = np.concatenate([weights[key]] * 2, -1)[..., 1:]
        for broken in (without, without | {key: grown}):
            with pytest.raises(zoo.ZooError, match=re.escape(key)):
                zoo.load(write(broken, tmp_path / "m.safetensors"))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", '{"model_type": "mistral"}', "'mistral'"),
        ("config.json", '{"model_type": "rwkv7", "attn": {"layers": [1]}}', "hybrid"),
        ("config.json", "{", "not valid JSON"),
        ("generation_config.json", '{"top_p": 7}', "top_p must be"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../m"}}', "its own folder"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "gone.safetensors"}}', "gone.safetensors"),
    ],
)
def test_bad_side_files(file, content, message, tmp_path):
    write(tensors("v4-random"), tmp_path / "model.safetensors")
    (tmp_path / file).write_text(content)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(tmp_path)


def test_what_is_not_a_model(tmp_path):
    with pytest.raises(zoo.ZooError, match="load_state"):
        zoo.load(RWKV / "v7-random-state.pth")
    with pytest.raises(zoo.ZooError, match="not an RWKV checkpoint"):
        zoo.load(write({"conv.weight": np.ones(2)}, tmp_path / "m.safetensors"))


def test_narrowing_that_would_overflow_is_refused(tmp_path):
    weights = tensors("v7-random")
    weights["head.weight"][0, 0] = 1e6
    with pytest.raises(zoo.ZooError, match="head has values too large for float16"):
        zoo.load(write(weights, tmp_path / "m.safetensors"), dtype="float16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"kernels": "fast"}, "kernels must be"),
        ({"kernels": "pallas", "device": "cpu"}, "NVIDIA GPU"),
        ({"device": "cpu:99"}, "no device"),
        ({"revision": "main"}, "only to the Hub"),
        ({"config": {"width": 3}}, "not 'width'"),
        ({"config": {"chat_format": "x"}}, "chat_format must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(RWKV / "v7-random.pth", **options)


def test_auto_keeps_the_stored_dtype_for_matrices_only():
    params = zoo.load(RWKV / "v7-random.pth", device="cpu").params
    for path, x in jax.tree.leaves_with_path(params):
        assert x.dtype.name == ("bfloat16" if path[-1].name == "values" else "float32")
