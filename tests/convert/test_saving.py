import json
import shutil

import jax
import pytest

import zoo
from tests.support import FIXTURES, NAMES, RWKV, assert_close, assert_identical, load, oracle
from zoo.convert.checkpoint import find_checkpoint

STORED = FIXTURES / "format-1"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_model_comes_back_bit_for_bit(name, dtype, tmp_path):
    load(name, dtype).save(tmp_path)
    assert_identical(
        zoo.load(tmp_path, dtype=dtype if jax.default_backend() == "gpu" else "auto"), load(name, dtype)
    )


@pytest.mark.parametrize("name", ["v4-random", "v7-random"])
def test_a_batch_of_states_comes_back_bit_for_bit(name, tmp_path):
    state = load(name).prefill(["one", "and another"])
    zoo.save_state(state, tmp_path / "s")
    assert_identical(zoo.load_state(tmp_path / "s", load(name, "bfloat16")), state)


@pytest.mark.parametrize("version", ["4", "5.0", "5.2", "6", "7"])
def test_what_version_1_stored_still_opens(version):
    folder = STORED / version
    weights = {key: x.view() for key, x in find_checkpoint(folder / "source.safetensors").tensors().items()}
    want = oracle.logits(weights, b"stored, then more")[-1]
    for model in (zoo.load(folder / "model"), zoo.load(folder / "source.safetensors", tokenizer="bytes")):
        state = zoo.load_state(folder / "state.safetensors", model)
        assert_close(model.generate(", then more", state=state, max_new_tokens=0).logits, want)


def test_a_later_format_is_refused_by_name(tmp_path):
    shutil.copytree(STORED / "7/model", tmp_path / "m")
    config = json.loads((tmp_path / "m/config.json").read_text())
    (tmp_path / "m/config.json").write_text(json.dumps(config | {"format_version": 3}))
    with pytest.raises(zoo.ZooError, match="format version 3.*Upgrade"):
        zoo.load(tmp_path / "m")


def test_saving_destroys_nothing(tmp_path):
    model, precious = load("v4-random"), tmp_path / "precious.pth"
    shutil.copy(RWKV / "v4-random.pth", precious)
    for save in (
        lambda: model.save(tmp_path),
        lambda: model.save(precious),
        lambda: zoo.save_state(model.init_state(), precious),
    ):
        with pytest.raises(zoo.ZooError, match="exists"):
            save()
    assert precious.read_bytes() == (RWKV / "v4-random.pth").read_bytes()


def test_an_interrupted_save_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("pathlib.Path.write_bytes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load("v4-random").save(tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_states_of_other_models_are_refused(tmp_path):
    zoo.save_state(zoo.random("rwkv7-tiny", 0).init_state(), tmp_path / "s")
    for path, model, message in [
        (tmp_path / "s", zoo.random("rwkv7-tiny", 1), "another model"),
        (RWKV / "v6-random-state.pth", load("v7-random"), "time_state has the shape"),
        (RWKV / "v6-random-state.pth", load("v4-random"), "RWKV-5 and later"),
        (RWKV / "v4-random.pth", load("v4-random"), "neither"),
    ]:
        with pytest.raises(zoo.ZooError, match=message):
            zoo.load_state(path, model)


def test_a_folder_that_exists_is_filled_and_not_replaced(tmp_path, monkeypatch):
    tmp_path.chmod(0o700)
    monkeypatch.chdir(tmp_path)
    load("v4-random").save(".")
    assert zoo.load(".", dtype="float32").config == load("v4-random").config
    assert tmp_path.stat().st_mode & 0o777 == 0o700 and not list(tmp_path.glob(".*"))
