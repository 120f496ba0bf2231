import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from pallas_kernels import matmul
from tests.support import FIXTURES, assert_close, oracle, write
from tests.support.checkpoints import random_tensors
from tests.support.glm import FP8
from tests.support.quantised import unpacked
from zoo.convert.checkpoint import find_checkpoint
from zoo.models import family_of, preset
from zoo.weights import Quantised, size_in_bytes
from zoo.weights.quantising import Quantisation
from zoo.weights.rounding import to_int4, to_int8
from zoo.weights.supply import computing_in, parameters

RNG = np.random.default_rng(0)
MATRIX = (RNG.standard_t(5, (300, 128)) * np.exp(RNG.standard_normal(128) / 2)).astype(np.float32)


def test_int8_is_within_half_a_step_and_int4_beats_q4_0():
    assert (
        np.abs(unpacked(to_int8(MATRIX, 128)) - MATRIX) <= np.abs(MATRIX).max(1, keepdims=True) / 253.9
    ).all()
    q4_0 = gguf.dequantize(
        gguf.quantize(MATRIX, gguf.GGMLQuantizationType.Q4_0), gguf.GGMLQuantizationType.Q4_0
    )
    assert np.linalg.norm(unpacked(to_int4(MATRIX, 32)) - MATRIX) < 0.9 * np.linalg.norm(q4_0 - MATRIX)
    for rounding in (to_int4, to_int8):
        assert not unpacked(rounding(0 * MATRIX, 32)).any()


@pytest.mark.parametrize(("rounding", "group"), [(to_int8, 128), (to_int8, 32), (to_int4, 32), (to_int4, 16)])
def test_the_product_and_its_gradient(rounding, group):
    weight, x = (
        computing_in(np.dtype("float32"), rounding(MATRIX, group)),
        RNG.standard_normal((3, 128), np.float32),
    )
    for rows in (x[:1], x):
        y, back = jax.vjp(lambda x: matmul(x, weight), rows)
        assert_close(y, rows @ unpacked(weight).T)
        assert_close(back(y / 300)[0], np.float64(y) / 300 @ unpacked(weight), atol=1e-3)
    assert_close(weight.array(), unpacked(weight), atol=1e-5)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("rows", [1, 4])
def test_no_product_writes_out_its_matrix(kind, rows):
    specs = Quantisation(kind).specs({"w": zoo.weights.matrix(16384, 1024)})
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.fixed), specs["w"])
    program = zoo.jit(matmul).lower(jnp.ones((rows, 1024)), shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 16384 * 1024 / 2


def assert_computes_with_its_rounded_weights(model, original):
    rounded = {path: unpacked(x) for path, x in parameters(model.params).items() if isinstance(x, Quantised)}
    arrays = original | {"head.weight": rounded.pop("head")}
    for path, stack in rounded.items():
        _, part, name = path.split(".")
        arrays |= {
            f"blocks.{i}.{'att' if part == 'time' else 'ffn'}.{name}.weight": x for i, x in enumerate(stack)
        }
    assert all(np.linalg.norm(x - original[name]) <= 0.1 * np.linalg.norm(x) for name, x in arrays.items())
    result = model.generate([5, 6, 7], max_new_tokens=3, seed=0, stop_tokens=())
    assert_close(result.logits, oracle.logits(arrays, [5, 6, 7, *result.token_ids])[-1])


def test_a_model_computes_with_the_rounded_weights(tmp_path):
    arrays = random_tensors("7", width=64, heads=2, ffn=80)
    model = zoo.load(write(arrays, tmp_path / "m.safetensors"), quantize="int4")
    blocks = model.params.blocks
    kinds = (
        blocks.time.key,
        blocks.channel.value,
        model.params.head,
        blocks.time.gate.up,
        model.params.embedding,
    )
    assert [x.values.dtype for x in kinds] == ["int32", "int8", "int8", "float32", "float32"]
    assert_computes_with_its_rounded_weights(model, arrays)


@pytest.mark.parametrize("name", ["int4", "orbax"])
def test_what_version_2_stored_still_opens(name):
    source = find_checkpoint(FIXTURES / "format-2/source.safetensors").tensors()
    model = zoo.load(FIXTURES / "format-2" / name)
    assert_computes_with_its_rounded_weights(model, {key: x.view() for key, x in source.items()})


def test_fp8_experts_are_rounded_from_their_true_values():
    fp8, int8 = (
        zoo.load(FP8, dtype="float32", quantize=kind).params.layers.experts.routed.up
        for kind in (None, "int8")
    )
    wide = np.asarray(fp8.array())
    assert (np.abs(unpacked(int8) - wide) <= np.abs(wide).max(-1, keepdims=True) / 253.9).all()


def test_rwkv_4_14b_fits_its_targets():
    specs = family_of(preset("rwkv4-14b")).specs(preset("rwkv4-14b"))
    int8, int4 = (
        size_in_bytes(Quantisation(kind).specs(specs), np.dtype("float16")) for kind in ("int8", "int4")
    )
    assert 14.1e9 < int8 < 15e9 and 7.1e9 < int4 < 8.8e9


def test_bad_requests(tmp_path):
    zoo.load("demo", quantize="int8").save(tmp_path / "int8")
    broken = random_tensors("4")
    broken["blocks.1.att.key.weight"][3, 4] = np.nan
    for source, options, message in [
        ("demo", {"quantize": "nf4"}, "'int8', 'int4' or None"),
        ("demo", {"group_size": 32}, "needs quantize"),
        ("demo", {"quantize": "int4", "group_size": 7}, "one of"),
        (tmp_path / "int8", {"quantize": "int4"}, "already in int8"),
        (write(broken, tmp_path / "nan.safetensors"), {"quantize": "int8"}, "not finite"),
        (write(broken, tmp_path / "nan.safetensors"), {"quantize": "int4", "group_size": 16}, "not finite"),
    ]:
        with pytest.raises(zoo.ZooError, match=message):
            zoo.load(source, **options)
