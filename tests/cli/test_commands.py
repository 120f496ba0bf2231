import io
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zoo
from tests.support import RWKV, divergence, expected, load, tensors
from tests.support.glm import TINY as GLM_TINY
from tests.support.transformer import CASES, EXACT, TINY
from zoo import cli

V7 = ["--model", RWKV / "v7-random.pth", "--tokenizer", "bytes", "--dtype", "float32"]
WANT = expected("v7-random")
TEXT = bytes(WANT["tokens"].tolist()).decode()


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(cli, "_keep_compiled_programs", lambda: None)

    def command(*arguments, stdin=b"", main=cli.main):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return main(list(map(str, arguments))), *capsys.readouterr()

    return command


def test_directions_and_the_steering_flags(run, tmp_path):
    (tmp_path / "good").write_bytes("\ufeffGood day\r\n\r\nSo glad\r\n".encode())
    (tmp_path / "bad").write_text("Bad day\nSo sad")
    model, files = load("v7-random"), ["--positive", tmp_path / "good", "--negative", tmp_path / "bad"]
    want, count = (
        zoo.find_directions(model, ["Good day", "So glad"], ["Bad day", "So sad"]),
        model.config.layers,
    )
    for name, writing, flags, edited, said in [
        (
            "a.npy",
            [],
            ["--ablate-per-layer", "--ablate"],
            model.ablate(want, per_layer=True),
            "per-layer mode",
        ),
        (
            "b",
            ["--layer=1"],
            ["--ablate-scale=2", "--ablate"],
            model.ablate(want[1], scale=2),
            "K = 1, scale 2",
        ),
        (
            "c.safetensors",
            [],
            ["--steer-layers=1", "--steer"],
            model.steer(want, layers=1),
            f"1 of {count} layers",
        ),
    ]:
        assert run("directions", *V7, *files, "--out", tmp_path / name, *writing)[0] == 0
        _, out, err = run("score", *V7, "--json", "--text", TEXT, *flags, tmp_path / name)
        assert said in err and json.loads(out)["logprobs"] == edited.score(TEXT).logprobs.tolist()
    for arguments, message in [
        (["directions", *files, "--out", tmp_path / "b"], "already exists"),
        (["generate", "x", "--ablate-scale", "0"], "needs --ablate"),
        (["generate", "x", "--ablate", ""], "Expected a path"),
        (["generate", "x", "--reasoning-effort", "low"], "needs a chat format"),
    ]:
        status, out, err = run(*arguments, *V7)
        assert (status, out) == (2, "") and message in err


def test_convert_folds_an_ablation(run, tmp_path):
    flags = ["--dtype=float32", "--ablate", f"{GLM_TINY}.outputs_k2.f32", "--fold"]
    assert run(GLM_TINY, tmp_path, *flags, main=cli.convert_main)[0] == 0
    streams = zoo.load(tmp_path).params.embedding.values @ np.fromfile(flags[2], "<f4").reshape(2, -1).T
    assert np.abs(streams).max() < 1e-5
    assert "7 delta, 2 indexed" in run("info", tmp_path)[1]


def test_the_bundled_model_writes_english_without_torch():
    script = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('zoo', run_name='__main__')"
    arguments = ["generate", "The people of", "--seed=0", "--max-new-tokens=400"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True, env=offline
    )
    common = re.findall(r"(?<!\S)(the|of|and|to|in|a|that|it|is|be|which|by|for|with|as)(?!\S)", done.stdout)
    assert len(common) > len(done.stdout.split()) / 4
    assert done.stderr.count("toy model") == 1
    assert sum(path.stat().st_size for path in (Path(zoo.__file__).parent / "demo").iterdir()) < 4_000_000


def test_generate_takes_its_prompt_three_ways(run):
    flags = [*V7, "--temperature", 0, "--max-new-tokens", 48, "--stop-tokens", "none"]
    want = (0, bytes(WANT["greedy"].tolist()).decode(errors="replace") + "\n", "")
    assert run("generate", TEXT, *flags) == want
    assert run("generate", "--prompt", TEXT, *flags) == want
    assert run("generate", *flags, stdin=f"\ufeff{TEXT}\r\n".encode()) == want


def test_json_and_states(run, tmp_path):
    flags = [*V7, "--temperature", 0, "--max-new-tokens", 5, "--json"]
    first = json.loads(run("generate", TEXT, *flags, "--save-state", tmp_path / "s")[1])
    second = json.loads(run("generate", *flags, "--state", tmp_path / "s")[1])
    assert first["token_ids"] + second["token_ids"] == WANT["greedy"][:10].tolist()
    assert (first["dtype"], first["stop_reason"], first["prompt_tokens"]) == ("float32", "length", 96)
    assert {"device", "kernels", "compile_seconds", "tokens_per_second"} < first.keys()


def test_stop_flags_read_escapes(run):
    result = json.loads(run("generate", "a", *V7, "--logit-bias", "10=99", "--stop", r"\n\n", "--json")[1])
    assert (result["token_ids"], result["stop_reason"]) == ([10, 10], "stop")


def test_chat_remembers(run):
    out = run(
        "chat", *V7, "--system", "S", "--temperature", 0, "--max-new-tokens", 4, "--json", stdin=b"a\n\nb\n"
    )[1]
    first, second = map(json.loads, out.splitlines())
    turns = zip(["system", "user", "assistant", "user"], ["S", "a", first["text"], "b"], strict=True)
    messages = [{"role": role, "content": text} for role, text in turns]
    assert second["token_ids"] == load("v7-random").chat(messages, temperature=0, max_new_tokens=4).token_ids


def test_score(run, tmp_path):
    (tmp_path / "t.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    perplexity = load("v7-random").score("one\ntwo").perplexity
    assert json.loads(run("score", tmp_path / "t.txt", *V7, "--json")[1])["perplexity"] == perplexity
    assert f"{perplexity:.4f}" in run("score", *V7, stdin=b"one\ntwo")[1]


def test_bits_per_byte_and_kl(run):
    other, own = (
        np.float64(expected("v7-random")["logits"]),
        zoo.load(RWKV / "v7-random.pth", quantize="int4", dtype="float32"),
    )
    found = json.loads(run("score", "--text", TEXT, *V7, "--json")[1])
    nats = np.logaddexp.reduce(other, 1)[:-1] - other[range(len(other) - 1), WANT["tokens"][1:]]
    assert found["bits_per_byte"] == pytest.approx(nats.mean() / np.log(2), 1e-5)
    found = json.loads(run("score", "--text", TEXT, *V7, "--quantize=int4", "--kl", V7[1], "--json")[1])
    assert found["kl"] == pytest.approx(divergence(own.forward(WANT["tokens"][None])[0][0], other), 0.05)


def test_info(run):
    summary = json.loads(run("info", RWKV / "v6-random.pth", "--json")[1])
    count = sum(x.size for x in tensors("v6-random").values())
    assert (summary["parameters"], summary["weight_bytes"]["float32"]) == (count, 4 * count)
    assert summary["state_bytes"] == 4 * 2 * (2 * 64 + 2 * 32 * 32)
    assert "RWKV-6" in run("info", "--model", RWKV / "v6-random.pth")[1]


def test_convert_writes_what_save_writes(run, tmp_path):
    arguments = RWKV / "v6-random.pth", tmp_path / "a", "--dtype", "bf16", "--tokenizer", "bytes"
    assert run(*arguments, main=cli.convert_main)[0] == 0
    load("v6-random", "bfloat16").save(tmp_path / "b")
    a, b = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b
    assert run(*arguments, main=cli.convert_main)[0] == 2


@pytest.mark.thorough
def test_bench():
    output = subprocess.check_output([sys.executable, "-m", "zoo", "bench", "--model=rwkv7-tiny", "--json"])
    measurements = json.loads(output)["measurements"]
    assert {"memory limit", "rwkv7-tiny decode", "rwkv7-tiny recurrence, chunked"} < {
        m["name"] for m in measurements
    }
    assert all(m["rate"] > 0 for m in measurements)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "a", "--model", "gone.pth"], "does not exist"),
        (["generate", "a", "--model", RWKV / "v4-random.pth"], "--tokenizer"),
        (["generate", "a", "--top-p", 3], "top_p must be"),
        (["generate", "a", *V7, "--thinking"], "zoo chat"),
        (["generate", *V7], "prompt is empty"),
        (["score", "gone.txt"], "gone.txt"),
        (["info", __file__], "not a checkpoint"),
    ],
)
def test_a_fault_is_one_line_and_status_2(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_alodlms_own_flags(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")
    case = next(case for case in CASES if case["name"] == "mixed_depths")
    (tmp_path / "c.yaml").write_text("model: {loop_start: 1, loop_end: 3, mask_token_id: 519}")
    keys = ("prompt", "mode", "q", "tau", "window_size", "position_penalty", "max_new_tokens")
    flags = ["generate", "--model", TINY, *(f"--{key.replace('_', '-')}={case[key]}" for key in keys)]
    others = "--json --draw --device cpu --precision fp32 --nccl-port 0 --gpu-memory-utilization 0.8"
    status, out, err = run(
        *flags, *others.split(), "--model-config", tmp_path / "c.yaml", "--max-model-len", 42
    )
    assert status == 0 and all(json.loads(out)[key] == case[key] for key in (*EXACT, "text"))
    assert "--nccl-port is not needed" in err and "step   1" in err
    assert os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.8"
    for more, message in (
        ("--max-model-len=41", "makes 42"),
        ("--gpu-memory-utilization=1", "between 0 and 1"),
    ):
        status, _, err = run(*flags, more)
        assert status == 2 and message in err
    assert json.loads(run("info", TINY, "--json")[1])["cache_bytes_per_token"] == 11 * 2 * 2 * 16 * 4


def test_the_sweep_example_compiles_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", str(TINY), CASES[0]["prompt"], "--out", str(tmp_path / "s.png")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/alodlm_sweep.py"), run_name="__main__")
    assert all(line.endswith("took 0.0 s") for line in capsys.readouterr().out.splitlines()[1:])
    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")


def test_chat_refuses_a_state_that_it_would_throw_away(run, tmp_path):
    zoo.save_state(load("v7-random").prefill("hi"), tmp_path / "s")
    status, _, err = run("chat", *V7, "--state", tmp_path / "s", stdin=b"hi\n")
    assert status == 2 and "starts afresh" in err
