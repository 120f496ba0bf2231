import json
import re
import shutil
import sys
import tracemalloc

import gguf
import jax
import numpy as np
import pytest
from safetensors import safe_open

import zoo
from tests.support import (
    FIXTURES,
    NAMES,
    RWKV,
    assert_close,
    assert_identical,
    expected,
    tensors,
    write,
)
from tests.support.checkpoints import random_tensors
from tests.support.edit import orthonormal
from tests.support.glm import FP8, TINY
from zoo.convert.checkpoint import find_checkpoint
from zoo.convert.containers import shards
from zoo.convert.rwkv.lora import Lora
from zoo.exporting.conversion import convert
from zoo.exporting.stablehlo import run_programs

V7, TIED = RWKV / "v7-random.pth", FIXTURES / "transformer/qwen3-tied"
Q8_0 = gguf.GGMLQuantizationType.Q8_0
FOLDERS = [
    *sorted((FIXTURES / "transformer").iterdir()),
    *sorted(path.parent for path in (FIXTURES / "glm").glob("*/expected.npz")),
    *(TINY, FP8, FIXTURES / "alodlm/tiny", RWKV / "transformers"),
]


def stored(source):
    return {name: x.view() for name, x in find_checkpoint(source).tensors().items()}


@pytest.mark.parametrize(
    "source", [*(RWKV / f"{name}.pth" for name in NAMES), *FOLDERS], ids=lambda x: x.name
)
def test_the_original_layout_comes_back_through_our_own(source, tmp_path):
    skipped = convert(source, tmp_path / "ours").skipped
    convert(tmp_path / "ours", tmp_path / "back", format="hf" if source.is_dir() else "pth")
    before, after = stored(source), stored(tmp_path / "back")
    assert before.keys() - after.keys() == set(skipped) and after.keys() <= before.keys()
    for name, x in after.items():
        assert x.shape == before[name].shape and np.array_equal(np.float32(x), np.float32(before[name])), name
    assert_identical(
        *(
            (m.params, [np.array(m.fingerprint)], {m.config: None})
            for m in map(zoo.load, (source, tmp_path / "back"))
        )
    )


@pytest.mark.parametrize(
    ("source", "format", "quantize"),
    [
        (V7, "safetensors", "int8"),
        (TINY, "safetensors", "int4"),
        (FP8, "orbax", None),
        ("demo", "orbax", "int4"),
    ],
)
def test_converting_ahead_equals_loading(source, format, quantize, tmp_path):
    convert(source, tmp_path, format=format, quantize=quantize)
    assert_identical(zoo.load(tmp_path), zoo.load(source, quantize=quantize))


def test_shards_and_stacks_that_overfill_one(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    model = zoo.load(TINY, quantize="int4")
    model.save(tmp_path)
    assert_identical(zoo.load(tmp_path), model)
    files = json.loads((tmp_path / shards.INDEX).read_text())["weight_map"]
    with safe_open(tmp_path / files["layers.experts.routed.up.values.1"], "numpy") as file:
        assert np.array_equal(
            file.get_tensor("layers.experts.routed.up.values.1"),
            model.params.layers.experts.routed.up.values[1],
        )
    (tmp_path / files["head.values"]).unlink()
    with pytest.raises(zoo.ZooError, match=files["head.values"]):
        zoo.load(tmp_path)


def test_converting_holds_a_few_matrices_and_loading_the_result_copies_none(tmp_path):
    arrays = random_tensors("4", layers=24, width=256, ffn=1024)
    source, size = write(arrays, tmp_path / "a.safetensors"), sum(x.nbytes for x in arrays.values())
    for work in (
        lambda: convert(source, tmp_path / "b", dtype="bfloat16"),
        lambda: zoo.load(tmp_path / "b", kernels="xla"),
    ):
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < size / 16


def test_the_exported_programs_match_the_rwkv_package(tmp_path):
    convert(RWKV / "v4-random.pth", tmp_path, format="stablehlo", dtype="float32")
    want = expected("v4-random")
    assert_close(run_programs(tmp_path, stored(tmp_path), np.int32(want["tokens"][:20])), want["logits"][:20])


def test_an_ablation_is_folded_for_other_tools_or_refused(tmp_path):
    model, directions = zoo.load(TIED, dtype="float32"), orthonormal(1, zoo.load(TIED).config.width)
    convert(TIED, tmp_path / "a", format="hf", dtype="float32", edit=lambda m: m.ablate(directions))
    for x, y in zip(
        *(jax.tree.leaves(m) for m in (zoo.load(tmp_path / "a"), model.ablate(directions).fold())),
        strict=True,
    ):
        assert_close(x, y, atol=1e-6)
    for edit, options, message in [
        (lambda m: m.ablate(directions), {"dtype": "bfloat16"}, "not be exact in bfloat16"),
        (lambda m: m.steer(directions[0]), {}, "cannot hold steering vectors"),
        (lambda m: m, {"quantize": "int8"}, "cannot hold int8"),
    ]:
        with pytest.raises(zoo.ZooError, match=message):
            convert(TIED, tmp_path / "b", format="hf", edit=edit, **options)
    assert not (tmp_path / "b").exists()


def test_a_lora_merges(tmp_path):
    rng, base = np.random.default_rng(0), {name: np.float32(x) for name, x in tensors("v7-random").items()}
    name, trained = "blocks.1.ffn.key", {"blocks.0.ln1.bias": base["blocks.0.ln1.bias"] + 1}
    a, b = (
        rng.standard_normal(s, np.float32) / 9
        for s in ((4, base[f"{name}.weight"].shape[1]), (len(base[f"{name}.weight"]), 4))
    )
    file = write({f"{name}.lora_A": a, f"{name}.lora_B.weight": b, **trained}, tmp_path / "lora.safetensors")
    lora = Lora(find_checkpoint(file).tensors(), 6.0)
    convert(V7, tmp_path / "m.pth", format="pth", dtype="float32", lora=lora)
    for key, x in stored(tmp_path / "m.pth").items():
        assert_close(x, (base | trained)[key] + (1.5 * b @ a if key == f"{name}.weight" else 0), atol=1e-6)
    with pytest.raises(zoo.ZooError, match="holds the source"):
        convert(V7, file, format="pth", lora=lora, overwrite=True)
    with pytest.raises(zoo.ZooError, match="does not fit the base at blocks.1.ffn.key"):
        convert(RWKV / "v4-random.pth", tmp_path / "other", lora=lora)


def test_only_a_converted_model_is_overwritten_and_only_when_asked(tmp_path):
    out = tmp_path / "out"
    convert(V7, out)
    with pytest.raises(zoo.ZooError, match="--overwrite"):
        convert("demo", out)
    with pytest.raises(zoo.ZooError, match="holds the source"):
        convert(out, out, overwrite=True)
    with pytest.raises(zoo.ZooError, match="holds the source"):
        convert(out, out / "model.safetensors", format="pth", overwrite=True)
    convert("demo", out, overwrite=True)
    assert zoo.load(out).config == zoo.load("demo").config and list(tmp_path.iterdir()) == [out]
    for mine in ("notes.txt", "params", "state.safetensors"):
        (out / mine).mkdir()
        with pytest.raises(zoo.ZooError, match=f"holds {mine}"):
            convert(V7, out, overwrite=True)
        (out / mine).rmdir()


def test_a_full_disk_or_a_kill_loses_nothing_and_leaves_nothing_that_loads(tmp_path, monkeypatch):
    out, seen = tmp_path / "out", tmp_path / "seen"
    convert(RWKV / "v4-random.pth", out, format="hf")
    before, calls = {name: np.array(x) for name, x in stored(out).items()}, iter(range(99))

    def filling_up(x):
        if next(calls) == 9:
            shutil.copytree(next(tmp_path.glob(".out*")), seen)  # What a kill would leave.
            raise OSError(28, "No space left on device")
        return np.array(x, order="C")

    with monkeypatch.context() as patch, pytest.raises(zoo.ZooError, match="No space left"):
        patch.setattr(np, "ascontiguousarray", filling_up)
        convert(RWKV / "v4-random.pth", out, format="hf", overwrite=True)
    assert_identical(stored(out), before)
    with pytest.raises(zoo.ZooError, match="not a checkpoint"):
        zoo.load(seen)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("old.rwkv", {}, "original .pth"), ("old.pqth", {}, "original .pth"), ("a.gguf", {}, "damaged GGUF")],
)
def test_other_files_are_refused_with_the_cure(name, options, message, tmp_path):
    (tmp_path / name).write_bytes(b"GGUF")
    with pytest.raises(zoo.ZooError, match=message):
        convert(tmp_path / name, tmp_path / "out", **options)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(zoo.ZooError, match=r"zoo-jax\[orbax\]"):
        convert(V7, tmp_path / "out", format="orbax")


def write_gguf(z, version, path):
    """As llama.cpp's converter lays RWKV out."""
    writer, z, low_rank = gguf.GGUFWriter(path, f"rwkv{version}"), dict(z), re.compile(r"[wavg][12]$")
    writer.add_wkv_head_size(32)
    writer.add_rescale_every_n_layers(int(version == "6"))
    for i in range(2):
        names = [
            f"blocks.{i}.att.{'time_maa_' if version == '6' else 'x_'}{c}"
            for c in {"6": "wkvrg", "7": "rwkvag"}[version]
        ]
        z[f"blocks.{i}.att.lerp_fused"] = np.stack([z.pop(name) for name in names])
    renames = {
        r"blocks\.0\.ln0": "token_embd_norm", "^emb": "token_embd", "^ln_out": "output_norm",
        "^head": "output",
        "blocks": "blk", "ln1": "attn_norm", "ln2": "attn_norm_2", "ln_x": "ln", "time_faaaa": "first",
        r"time_maa_(w\d)": r"\1", r"time_maa_|\bx_": "lerp_", "time_decay": "decay", r"att\.": "time_mix_",
        r"ffn\.": "channel_mix_", r"(?<!\.bias)(?<!\.weight)$": ".weight",
    }  # fmt: skip
    for name, x in z.items():
        x = x.mT if low_rank.search(name) else x.ravel() if name.endswith("r_k") else x
        halved = version == "6" and name in ("blocks.1.att.output.weight", "blocks.1.ffn.value.weight")
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if name == "output.weight":
            writer.add_tensor(name, gguf.quantize(x, Q8_0), raw_dtype=Q8_0)
        else:
            writer.add_tensor(name, np.ascontiguousarray(x / (1 + halved)))
    for finish in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        finish()


@pytest.mark.parametrize("version", ["6", "7"])
def test_gguf_gives_back_its_source(version, tmp_path):
    z = random_tensors(version, width=64, heads=2)
    write_gguf(z, version, tmp_path / "m.gguf")
    convert(tmp_path / "m.gguf", tmp_path / "m.pth", format="pth")
    z["head.weight"] = gguf.dequantize(gguf.quantize(z["head.weight"], Q8_0), Q8_0)
    assert_identical(
        stored(tmp_path / "m.pth"),
        {name: x for name, x in z.items() if not re.match(r"blocks\.0\.att\.v\d", name)},
    )
