"""The host's methods on a family whose state is a cache."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import zoo
from tests.support import GREEDY, assert_close
from tests.support.transformer import DENSE, TINY, dense, edited, expected

PROMPT = expected()["tokens"].tolist()
LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 50.0), "temperature": 1, "seed": 0}


@pytest.mark.thorough
def test_the_cache_grows_and_rows_are_independent():
    model, prompts = dense(), [PROMPT * 4, PROMPT[:1], PROMPT]
    for prompt, result in zip(
        prompts, model.generate(prompts, max_new_tokens=[300, 5, 90], **GREEDY), strict=True
    ):
        logits = model.forward([prompt + result.token_ids])[0][0, len(prompt) - 1 :]
        assert logits[:-1].argmax(-1).tolist() == result.token_ids
        assert_close(result.logits, logits[-1])


def test_states_fork_stack_save_and_rewind(tmp_path):
    model = dense()
    start = model.prefill(PROMPT)
    whole = model.generate(state=start, max_new_tokens=40, **LETTERS)
    for at in (0, 9, 30):
        part = model.generate(state=start, stop=whole.text[at : at + 3], **LETTERS)
        assert part.token_ids == whole.token_ids[: at + 3]
        zoo.save_state(zoo.stack_states([part.state, model.init_state(1, 5)]), tmp_path / "s")
        rows = model.generate([[1], [1]], state=zoo.load_state(tmp_path / "s", model), max_new_tokens=0)
        for row, before in zip(rows, [PROMPT + part.token_ids, []], strict=True):
            assert_close(row.logits, model.generate([*before, 1], max_new_tokens=0).logits)
    half = dense("qwen3", "bfloat16")
    assert (
        half.generate(
            state=zoo.load_state(tmp_path / "s", half)[0], max_new_tokens=1
        ).state.memory.keys.itemsize
        == 2
    )


def test_a_batch_is_split_by_the_bytes_that_it_may_need(monkeypatch):
    model, sizes = dense(), []
    row_bytes = sum(x.nbytes for x in jax.tree.leaves(model.init_state(1, 256).memory))
    monkeypatch.setattr("zoo.decoding.room._HOST_BYTES", 5 * row_bytes)
    monkeypatch.setattr("zoo.decoding.decoder._bucket", lambda rows: sizes.append(rows) or rows)
    want = expected()["greedy"].tolist()
    budgets = [3, 3, 3, 3, 900, 3]
    results = model.generate([PROMPT] * 6, max_new_tokens=budgets, stop_tokens=want[2], temperature=0)
    assert sizes == [4, 1, 1] and all(r.token_ids == want[: want.index(want[2])] for r in results)


def test_a_cache_cannot_be_cut_below_its_tokens():
    state = dense().prefill(PROMPT)
    assert state.resized(60).capacity == 60
    with pytest.raises(zoo.ZooError, match="60 tokens or more, not 59"):
        state.resized(59)
    with pytest.raises(zoo.ZooError, match="cut to 4 of its 60 tokens"):
        dense().generate(state=jax.jit(lambda state: state.resized(4))(state))


def test_the_context_is_a_limit():
    model = zoo.load(DENSE / "qwen3", config={"max_model_len": 64})
    for budget in (4, None):
        assert (
            model.generate(PROMPT, max_new_tokens=budget, **GREEDY).token_ids
            == expected()["greedy"][:4].tolist()
        )
    with pytest.raises(zoo.ZooError, match="60 tokens, and max_new_tokens is 5, which makes 65.* holds 64"):
        model.stream(PROMPT, max_new_tokens=5)
    with pytest.raises(zoo.ZooError, match="has 120 tokens.* holds 64"):
        model.prefill(PROMPT, model.prefill(PROMPT))


def test_a_text_beyond_the_context_is_scored_in_windows():
    score = zoo.load(DENSE / "qwen3", config={"max_model_len": 32}).score(PROMPT)
    assert score.token_ids == PROMPT[1:]
    for start, first, end in ((0, 1, 32), (16, 32, 48), (32, 48, 60)):
        logs = log_softmax(dense().forward([PROMPT[start:end]])[0][0], -1)
        want = [logs[at - start - 1, PROMPT[at]] for at in range(first, end)]
        assert_close(score.logprobs[first - 1 : end - 1], want)


def test_temperature_comes_before_top_p():
    odds = np.exp(log_softmax(expected()["logits"][-1] / 3))
    order = np.argsort(-odds)
    kept = order[: np.searchsorted(odds[order].cumsum(), 0.05) + 1]
    state = dense().prefill(PROMPT)
    results = dense().generate(
        [[]] * 128, state=state, temperature=3, top_p=0.05, max_new_tokens=1, seed=0, stop_tokens=()
    )
    assert len(kept) > 2 and {result.token_ids[0] for result in results} == set(kept)


def test_chat_feeds_only_what_is_new(tmp_path):
    folder = edited(TINY, tmp_path, "tokenizer_config.json", added_tokens_decoder={})
    for name in ("exit_gate.pt", "alodlm_config.json"):
        (folder / name).unlink()
    model, asked = zoo.load(folder), [{"role": "user", "content": "Add two and five."}]
    assert model.config.name == "Qwen3" and model.defaults.stop_tokens == (518,)
    ids = model.tokenizer.encode("<|im_start|>user\nAdd two and five.<|im_end|>\n<|im_start|>assistant\n")
    first = model.chat(asked, max_new_tokens=0)
    assert first.prompt_tokens == len(ids) and ids[0] == 517
    assert model.chat("Add two and five.<|im_end|>", max_new_tokens=0).prompt_tokens > len(ids) + 3
    for opening, skipped in (("Add two and five.", len(ids)), ("Greet the dog.", 0)):
        messages = [{"role": "user", "content": opening}, {"role": "assistant", "content": "Yes."}, *asked]
        fresh, resumed = (model.chat(messages, state=s, max_new_tokens=9) for s in (None, first.state))
        assert (resumed.token_ids, resumed.prompt_tokens) == (fresh.token_ids, fresh.prompt_tokens - skipped)
    forced = {"logit_bias": {517: 99}, "max_new_tokens": 2}
    assert (
        model.generate(ids, **forced).text == ""
        and model.generate(ids, stop="<|im_start|>", **forced).token_ids == []
    )


def test_what_cannot_apply_is_refused():
    with pytest.raises(zoo.ZooError, match="no chat template"):
        dense().chat("hi")
    with pytest.raises(zoo.ZooError, match="'tau' is not a setting of Qwen3"):
        dense().generate("hi", tau=0.1)
    with pytest.raises(zoo.ZooError, match="needs an ALoDLM"):
        zoo.forward_depths(dense(), [[1]])
    with pytest.raises(zoo.ZooError, match="another model"):
        dense("llama3").generate("a", state=dense().prefill("a"))
