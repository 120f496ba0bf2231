import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import zoo
from tests.support import FIXTURES, GREEDY, assert_close, assert_identical, divergence, load, oracle, tensors
from tests.support.transformer import DENSE, dense, tiny
from zoo import cli
from zoo.convert.checkpoint import find_checkpoint
from zoo.exporting.conversion import convert
from zoo.training import Progress, combine, read_packs, split, step

TEXTS = [f"{i} and one make {i + 1}." for i in range(60)]
TOKENS = np.arange(40, 60)[None]
SETTINGS = {"steps": 6, "length": 32, "learning_rate": 0.01, "rank": 4, "save_every": 4, "held_out": 0.1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return zoo.train(dense(), TEXTS, tmp_path_factory.mktemp("run"), **SETTINGS)


def test_lora_learns_and_leaves_a_log_and_a_curve(run):
    steps, losses = run.curve("held_out_loss")
    assert steps == [0, 6] and losses[1] < losses[0] - 0.3
    assert list(map(json.loads, run.path.with_name("metrics.jsonl").read_text().splitlines())) == run.history
    assert_close(run.curve("learning_rate")[1], 0.005 * (1 + np.cos(np.pi * np.arange(6) / 6)), 1e-8)
    assert run.path.with_name("loss.png").read_bytes().startswith(b"\x89PNG")


def test_an_adapter_loads_merges_and_exports(run, tmp_path):
    adapted, wanted = dense().adapt(run.path.parent), run.model.forward(TOKENS)[0]
    assert_identical(adapted, run.model)
    convert(DENSE / "qwen3", tmp_path / "hf", format="hf", adapter=run.path, verify=True)
    for model in (adapted.merge(), zoo.load(tmp_path / "hf")):
        assert_close(model.forward(TOKENS)[0], wanted)
    name, pair = "model.layers.1.mlp.up_proj.weight", load_file(run.path)
    before, after = (find_checkpoint(x).tensors()[name].view() for x in (DENSE / "qwen3", tmp_path / "hf"))
    assert_close(after - before, 2 * pair["blocks.ffn.up.up"][1] @ pair["blocks.ffn.up.down"][1], 1e-6)
    assert (
        divergence(zoo.load(DENSE / "qwen3", quantize="int8").adapt(run.path).forward(TOKENS)[0], wanted)
        < 1e-2
    )
    for misuse, message in (
        (lambda: dense("qwen3-tied").adapt(run.path), "another base"),
        (lambda: adapted.adapt(run.path), "already"),
        (lambda: split(adapted, rank=2), "keeps its rank"),
        (lambda: zoo.load(run.path.parent), "is a training run"),
        (lambda: adapted.save(tmp_path / "saved"), "save_adapter"),
        (lambda: adapted.save_adapter(tmp_path / "hf/model.safetensors"), "not an adapter"),
        (lambda: dense().adapt(tmp_path / "hf/model.safetensors"), "not an adapter"),
        (lambda: adapted.generate(state=dense().prefill("a")), "another model"),
    ):
        with pytest.raises(zoo.ZooError, match=message):
            misuse()


def test_a_run_resumes_to_the_same_bits_and_only_with_the_same_settings(run, tmp_path):
    out = shutil.copytree(run.path.parent, tmp_path / "run")
    for change, message in (({"rank": 5}, "rank was 4, and is 5"), ({"held_out": 0}, "data was")):
        with pytest.raises(zoo.ZooError, match=message):
            zoo.train(dense(), TEXTS, out, **SETTINGS | change)
    with pytest.raises(zoo.ZooError, match="the model's norm_eps was"):
        zoo.train(dense().replace(config=replace(dense().config, norm_eps=0.1)), TEXTS, out, **SETTINGS)
    bare = shutil.copytree(out, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(zoo.ZooError, match="seed was 0"):  # Its result would pass for the new run's.
        zoo.train(dense(), TEXTS, bare, **SETTINGS, seed=1)
    shutil.rmtree(out / "checkpoints/6")
    (out / run.path.name).unlink()
    with (out / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')
    again = zoo.train(dense(), TEXTS, out, **SETTINGS)
    assert_identical(again.model, run.model)
    assert again.curve() == run.curve() and again.history[:5] == run.history[:5]


def test_a_run_in_format_1_resumes(tmp_path):
    out = shutil.copytree(FIXTURES / "format-1/training", tmp_path / "run")
    stored = dense().adapt(out)
    (out / "adapter.safetensors").unlink()
    assert_identical(zoo.train(dense(), TEXTS, out, **SETTINGS | {"rank": 1}).model, stored)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(tmp_path):
    with pytest.raises(zoo.ZooError, match="not finite at step 2"):
        zoo.train(
            dense(), TEXTS, tmp_path, **SETTINGS | {"learning_rate": 1e30, "save_every": 1, "held_out": 0}
        )
    assert [x.name for x in (tmp_path / "checkpoints").iterdir()] == ["1"]


def test_accumulating_equals_one_batch_and_a_mesh_equals_one_device(monkeypatch):
    monkeypatch.setattr("zoo.layers.cross_entropy._PIECE", 96)
    batch, found = read_packs(dense(), TEXTS, 48).batch([[0, 1], [2, -1]]), []
    for model, given in (
        (dense(), batch),
        (zoo.load(DENSE / "qwen3", mesh={"data": 2, "model": 2}), jax.tree.map(np.concatenate, batch)),
    ):
        (trainable, frozen), sgd = split(model, "full"), optax.sgd(1.0)
        found.append(zoo.jit(step, static_argnums=3)(Progress.start(trainable, sgd), frozen, given, sgd))
    for a, b in zip(*map(jax.tree.leaves, found), strict=True):
        assert_close(a, b, 1e-5)


def test_master_weights_are_float32_and_a_quantised_base_stays_packed():
    trainable, frozen = split(dense(dtype="bfloat16"), "full")
    assert {x.dtype.name for x in trainable.values()} == {"float32"}
    assert_identical(combine(trainable, frozen), dense(dtype="bfloat16"))
    base = zoo.load(DENSE / "qwen3", quantize="int4", tokenizer="bytes", dtype="bfloat16")
    tuned = zoo.train(base, TEXTS, **SETTINGS | {"accumulate": 2})
    assert tuned.held_out_loss < tuned.history[0]["held_out_loss"] - 0.3
    assert_identical(tuned.model.params.blocks.ffn.up.base, base.params.blocks.ffn.up)


def test_the_command_tunes_a_state_that_the_oracle_agrees_with(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "_keep_compiled_programs", lambda: None)
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in [*TEXTS, ""]))
    source = ["--model", FIXTURES / "rwkv/v7-random.pth", "--tokenizer=bytes", "--dtype=float32"]
    flags = ["--method=state", "--steps=5", "--length=24", "--learning-rate=0.1", "--batch-size=2"]
    assert (
        cli.main(list(map(str, ["train", tmp_path / "a.jsonl", "--out", tmp_path / "run", *flags, *source])))
        == 0
    )
    assert "a.jsonl, line 61: It is empty" in capsys.readouterr().err
    model, file = load("v7-random"), tmp_path / "run/state.pth"
    state, stored = (
        zoo.load_state(file, model),
        {key: x.view() for key, x in find_checkpoint(file).tensors().items()},
    )
    assert_close(model.forward(TOKENS, state)[0][0], oracle.logits(tensors("v7-random") | stored, TOKENS[0]))
    assert model.score(TEXTS[7], state=state).perplexity < model.score(TEXTS[7]).perplexity


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "dpo"}, "method must be"),
        ({"method": "state"}, "RWKV-5 and later"),
        ({"method": "full", "rank": 2}, "rank is LoRA's"),
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"length": 10**6}, "context holds"),
        ({"held_out": 1, "length": 8}, "share from 0"),
        ({"out": FIXTURES, "length": 8}, "not the folder of a training run"),
    ],
)
def test_bad_settings(arguments, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.train(dense(), TEXTS, **{"length": 8} | arguments)


def test_a_new_gate_exits_as_asked_and_an_adapter_holds_it(tmp_path):
    model = zoo.as_alodlm(
        dense("qwen3-tied"),
        loop_start=0,
        loop_end=1,
        mask_token_id=255,
        max_depth=3,
        gate_init_pi=[0.5, 0.1, 0.4],
    )
    assert_close(jax.nn.sigmoid(model.params.gate.depth_bias), [0.5, 0.2, 0.5])
    combine(*split(tiny())).save_adapter(tmp_path / "a")
    assert "gate.weight" in load_file(tmp_path / "a")


@pytest.mark.long
def test_a_qwen3_becomes_an_alodlm_that_commits_several_tokens_a_step(tmp_path):
    alphabet = "abcdefghijklmnopqrstuvwxyz" * 3
    model = zoo.as_alodlm(
        zoo.random("qwen3-tiny", tokenizer="bytes"),
        loop_start=1,
        loop_end=2,
        mask_token_id=255,
        max_depth=2,
        block_size=8,
    )
    texts = [alphabet[i : i + 31] for i in range(26)] * 2
    zoo.train(
        model,
        texts,
        tmp_path,
        method="full",
        steps=250,
        length=32,
        batch_size=8,
        learning_rate=3e-3,
        held_out=0,
    )
    result = zoo.load(tmp_path / "model").generate("defghijk", max_new_tokens=20, window_size=8, **GREEDY)
    assert result.text == alphabet[11:31] and result.outer_steps <= 10


@pytest.mark.long
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(TEXTS))

    def start(name):
        flags = ["--method=full", "--steps=40", "--length=32", "--save-every=1", "--learning-rate=1e-3"]
        command = [sys.executable, "-m", "zoo", "train", tmp_path / "a.txt", "--out", tmp_path / name, *flags]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL)

    assert start("whole").wait() == 0
    torn = 0
    for at, delay in ((1, 0), (7, 0.004), (15, 0.02), (23, 0.05), (40, 0)):
        process = start("killed")
        while process.poll() is None and not any((tmp_path / "killed/checkpoints").glob(f"{at}[.]*")):
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
        process.wait()
        torn += any((tmp_path / "killed/checkpoints").glob("*tmp*"))
    assert torn and start("killed").wait() == 0
    assert_identical(*(zoo.load(tmp_path / name / "model") for name in ("whole", "killed")))
    logs = [
        [json.loads(x).get("loss") for x in (tmp_path / name / "metrics.jsonl").open()]
        for name in ("whole", "killed")
    ]
    assert logs[0] == logs[1]
