import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zoo
from tests.support import GREEDY, RWKV, assert_close, expected

pytestmark = pytest.mark.long
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_flax_classifier_learns():
    pytest.importorskip("flax")
    assert runpy.run_path(EXAMPLES / "flax_classifier.py")["main"]() > 0.8


def test_the_bundled_models_script_learns(tmp_path):
    (tmp_path / "a.txt").write_text("the whale " * 1000)
    command = [sys.executable, EXAMPLES / "train_demo.py", tmp_path / "out", tmp_path / "a.txt", "--steps=25"]
    subprocess.run(command, check=True)
    assert zoo.load(tmp_path / "out/model").generate("the w", max_new_tokens=9, **GREEDY).text == "hale the "


def test_a_tuned_state_changes_the_bundled_models_style():
    """To capitals. So small a model forgets its first state after a few words."""
    model = zoo.load("demo")
    text = model.generate("The ", max_new_tokens=3000, seed=0, stop_tokens=()).text.upper()
    settings = {"steps": 100, "length": 16, "batch_size": 4, "learning_rate": 0.1}
    tuned = zoo.train(model, [text], method="state", **settings).model
    texts = (
        "".join(x.text for x in m.generate(["T"] * 16, max_new_tokens=12, seed=0)) for m in (model, tuned)
    )
    before, after = (np.mean([x.isupper() for x in text if x.isalpha()]) for text in texts)
    assert before < 0.3 and after > 0.8


def test_lm_eval_gets_the_oracles_answers(tmp_path):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance

    from zoo.evaluation.harness import ZooLM

    want, source = (
        expected("v7-random"),
        {"pretrained": str(RWKV / "v7-random.pth"), "tokenizer": "bytes", "dtype": "float32"},
    )
    lm, text, ids = ZooLM(**source), bytes(want["tokens"].tolist()).decode(), want["tokens"]
    logprobs = np.float64(want["logits"]) - np.logaddexp.reduce(np.float64(want["logits"]), 1, keepdims=True)
    own, greedy = logprobs[range(len(ids) - 1), ids[1:]], want["greedy"].tolist()

    def ask(kind, *arguments):
        return getattr(lm, kind)([Instance(kind, {}, x, 0) for x in arguments])

    (total, is_greedy), (shorter, _) = ask("loglikelihood", (text[:2], text[2:]), (text[:2], text[2:9]))
    assert_close([total, shorter], [own[1:].sum(), own[1:8].sum()], 1e-3)
    assert not is_greedy and lm._loglikelihood_tokens([(None, ids.tolist(), greedy[:5])])[0][1]
    assert ask("loglikelihood_rolling", (text,)) == pytest.approx([ask("loglikelihood", ("", text))[0][0]])
    assert ask("generate_until", (text, {"until": [], "max_gen_toks": 4, "num_beams": 1})) == [
        lm.model.tokenizer.decode(greedy[:4])
    ]

    (tmp_path / "a.jsonl").write_text(json.dumps({"context": text[:2], "rest": text[2:9]}))
    files = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "a.jsonl")}}}
    task = {
        "task": "a",
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": "rest",
    }
    (tmp_path / "a.yaml").write_text(json.dumps(task | files))
    flags = [
        "--model=zoo",
        "--model_args",
        ",".join(map("=".join, source.items())),
        "--output_path",
        tmp_path / "out",
    ]
    subprocess.run(
        [sys.executable, "-m", "zoo.evaluation", "run", "--tasks", tmp_path / "a.yaml", *flags], check=True
    )
    found = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())
    assert found["results"]["a"]["perplexity,none"] == pytest.approx(np.exp(-own[1:8].sum()), 1e-3)
