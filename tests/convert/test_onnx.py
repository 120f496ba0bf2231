import numpy as np
import pytest

import zoo
from tests.support import GREEDY, NAMES, RWKV, assert_close, expected, load
from tests.support.transformer import DENSE
from zoo.exporting.conversion import convert

onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15")


def plain_logits(path, tokens):
    """As docs/converting.md says."""
    session, found = onnxruntime.InferenceSession(path), []
    state = {
        x.name: np.full(x.shape, -1e30 * ("exponent" in x.name), np.float32) for x in session.get_inputs()[1:]
    }
    for token in tokens:
        logits, *after = session.run(
            ["logits", *(f"next.{name}" for name in state)], state | {"token": np.int32([token])}
        )
        state = dict(zip(state, after, strict=True))
        found.append(logits[0])
    return np.array(found)


@pytest.mark.parametrize("name", NAMES)
def test_plain_onnxruntime_matches_the_rwkv_package(name, tmp_path):
    convert(RWKV / f"{name}.pth", tmp_path / "m.onnx", format="onnx", dtype="float32")
    assert_close(
        plain_logits(tmp_path / "m.onnx", expected(name)["tokens"]), expected(name)["logits"], atol=1e-4
    )
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


def test_a_large_model_has_external_data_and_generates_through_load(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.exporting.onnx.MOST_INLINE_BYTES", 0)
    convert(RWKV / "v7-random.pth", tmp_path / "m.onnx", format="onnx", dtype="float32", tokenizer="bytes")
    assert (tmp_path / "m.onnx.data").stat().st_size > (tmp_path / "m.onnx").stat().st_size
    model, want = zoo.load(tmp_path / "m.onnx"), expected("v7-random")
    state = load("v7-random").prefill(want["tokens"][:9])
    result = model.generate(want["tokens"][9:], state=state, max_new_tokens=48, **GREEDY)
    assert result.token_ids == want["greedy"].tolist() and result.text
    for misuse in (
        lambda: model.save(tmp_path / "saved"),
        lambda: model.steer(np.ones(model.config.width)).forward([[1]]),
        lambda: zoo.load(tmp_path / "m.onnx", quantize="int8"),
        lambda: convert(tmp_path / "m.onnx", tmp_path / "again"),
    ):
        with pytest.raises(zoo.ZooError, match="original checkpoint"):
            misuse()
    (tmp_path / "m.onnx.data").unlink()
    with pytest.raises(zoo.ZooError, match="m.onnx.data"):
        zoo.load(tmp_path / "m.onnx")


def test_float16_halves_the_file(tmp_path):
    full, half = (
        convert("demo", tmp_path / f"{x}.onnx", format="onnx", dtype=x) for x in ("float32", "float16")
    )
    wide, narrow = (plain_logits(tmp_path / f"{x}.onnx", b"Call me") for x in ("float32", "float16"))
    assert half.size < 0.6 * full.size
    assert_close(narrow, wide, atol=0.05)


def test_what_it_cannot_hold_is_refused(tmp_path):
    for source, options, message in [
        (DENSE / "qwen3", {}, "stablehlo"),
        ("demo", {"dtype": "bf16"}, "float32 or float16"),
    ]:
        with pytest.raises(zoo.ZooError, match=message):
            convert(source, tmp_path / "m.onnx", format="onnx", **options)
    assert not list(tmp_path.iterdir())
