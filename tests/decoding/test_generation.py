import json
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import zoo
from tests.support import GREEDY, RWKV, assert_close, expected, load, oracle, tensors
from zoo.layers.kernels import Kernels

NAME = "v7-random"
WANT = expected(NAME)
PROMPT = WANT["tokens"].tolist()
LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 50.0), "temperature": 3.0, "top_p": 1.0, "seed": 0}


@pytest.fixture
def model():
    return load(NAME)


@pytest.mark.parametrize("name", ["v4-random", "v6-random", "v7-random"])
def test_a_batch_row_equals_the_prompt_alone(name):
    model, want = load(name), expected(name)
    lengths = [96, 1, 3, 17, 64, 65, 5, 9, 2, 40, 11]
    prompts = [want["tokens"][:n] for n in lengths]
    for result, n in zip(model.generate(prompts, max_new_tokens=0), lengths, strict=True):
        assert_close(result.logits, want["logits"][n - 1])
    budgets, temperatures = list(range(3, 14)), [0, 0.7] * 5 + [1]
    batch = model.generate(
        prompts, max_new_tokens=budgets, temperature=temperatures, seed=10, frequency_penalty=0.5
    )
    for i, result in enumerate(batch):
        alone = model.generate(
            prompts[i],
            max_new_tokens=budgets[i],
            temperature=temperatures[i],
            seed=10 + i,
            frequency_penalty=0.5,
        )
        assert (result.token_ids, result.text, result.state) == (alone.token_ids, alone.text, None)
        assert_close(result.logits, alone.logits)


@pytest.mark.thorough
def test_a_large_batch_keeps_its_order(model):
    results = model.generate([PROMPT[: n + 1] for n in range(66)], max_new_tokens=1, **GREEDY)
    assert [r.token_ids[0] for r in results] == WANT["logits"][:66].argmax(-1).tolist()


def test_a_long_prompt_is_read_in_pieces(model):
    tokens = np.random.default_rng(0).integers(256, size=512 + 256 + 70)
    want = oracle.logits(tensors(NAME), tokens)
    assert_close(model.generate(tokens, max_new_tokens=0).logits, want[-1])
    logprobs = want - np.logaddexp.reduce(want, -1, keepdims=True)
    assert_close(model.score(tokens).logprobs, logprobs[np.arange(len(tokens) - 1), tokens[1:]])


def test_a_state_continues_and_is_never_changed(model):
    first = model.generate(PROMPT, max_new_tokens=20, **GREEDY)
    before = jax.tree.map(np.array, first.state)
    for _ in range(2):
        assert (
            model.generate(state=first.state, max_new_tokens=28, **GREEDY).token_ids
            == WANT["greedy"][20:].tolist()
        )
    jax.tree.map(np.testing.assert_array_equal, first.state, before)
    assert model.generate(PROMPT, max_new_tokens=20, **GREEDY).token_ids == first.token_ids


def test_prefill_forks_and_stacks(model):
    state, greedy = model.prefill(PROMPT[:50]), WANT["greedy"][:6].tolist()
    forked = model.generate(
        [PROMPT[50:], PROMPT[50:60]], state=state, max_new_tokens=6, keep_state=True, **GREEDY
    )
    assert forked[0].token_ids == greedy
    assert [r.state.length.item() for r in forked] == [102, 66]
    both = zoo.stack_states([state, model.prefill([PROMPT[50:], PROMPT[50:70]], state)])
    assert both.length.tolist() == [50, 96, 70]
    assert model.generate(state=both, max_new_tokens=6, **GREEDY)[1].token_ids == greedy
    mixed = model.generate([PROMPT, []], state=[model.prefill([]), both[1]], max_new_tokens=6, **GREEDY)
    assert [r.token_ids for r in mixed] == [greedy, greedy]


@pytest.mark.thorough
def test_a_stop_string_at_every_offset_leaves_the_exact_state(model, tmp_path):
    whole = model.generate(PROMPT, max_new_tokens=40, **LETTERS)
    for end in range(3, 36):
        stop = whole.text[end - 3 : end]
        assert whole.text.index(stop) == end - 3
        result = model.generate(PROMPT, max_new_tokens=40, stop=[stop, "never"], **LETTERS)
        assert (result.text, result.stop_reason) == (whole.text[: end - 3], "stop")
        assert result.token_ids == whole.token_ids[:end]
        zoo.save_state(result.state, tmp_path / "s")
        resumed = model.generate(state=zoo.load_state(tmp_path / "s", model), max_new_tokens=4, **GREEDY)
        longer = model.generate(PROMPT + result.token_ids, max_new_tokens=4, **GREEDY)
        assert resumed.token_ids == longer.token_ids
        assert_close(resumed.logits, longer.logits)


def test_rows_stop_on_their_own(model):
    settings = LETTERS | {
        "max_new_tokens": 40,
        "stop": ["q", "zz"],
        "stop_tokens": [ord("e")],
        "keep_state": True,
    }
    batch = model.generate([PROMPT] * 8, **settings)
    assert {r.stop_reason for r in batch} >= {"stop", "eos"}
    for i, result in enumerate(batch):
        alone = model.generate(PROMPT, **settings | {"seed": i})
        assert (result.token_ids, result.stop_reason) == (alone.token_ids, alone.stop_reason)
        assert_close(result.logits, model.generate(PROMPT + result.token_ids, max_new_tokens=0).logits)


def test_a_stop_token_is_in_neither_text_nor_state(model):
    greedy = WANT["greedy"].tolist()
    result = model.generate(PROMPT, temperature=0, stop_tokens=[greedy[5]])
    assert (result.token_ids, result.stop_reason) == (greedy[: greedy.index(greedy[5])], "eos")
    assert model.generate(state=result.state, max_new_tokens=1, **GREEDY).token_ids == [greedy[5]]
    assert model.generate(PROMPT, logit_bias={0: 100}).stop_reason == "eos"


def test_a_stream_adds_up_to_the_result(model):
    settings = {"max_new_tokens": 150, "seed": 3, "stop_tokens": (), "logprobs": 2}
    *pieces, last = model.stream(PROMPT, **settings)
    result = model.generate(PROMPT, **settings)
    assert "".join(p.text for p in [*pieces, last]) == last.result.text == result.text
    assert result.text == bytes(result.token_ids).decode(errors="replace")
    assert [p.token_ids[0] for p in pieces] == result.token_ids
    assert [p.logprobs[0] for p in pieces] == result.logprobs
    assert [p.generated_tokens for p in pieces] == list(range(1, 151))


def test_logprobs_come_from_the_raw_logits(model):
    raw = WANT["logits"][-1] - np.logaddexp.reduce(WANT["logits"][-1])
    result = model.generate(PROMPT, max_new_tokens=1, logprobs=3, logit_bias={9: 100}, temperature=0.5)
    (found,) = result.logprobs
    assert (found.token_id, list(found.top)) == (9, np.argsort(-raw)[:3].tolist())
    assert_close([found.logprob, *found.top.values()], raw[[9, *found.top]])
    assert json.loads(json.dumps(result.to_dict()))["logprobs"][0]["token_id"] == 9


def test_penalties_follow_the_rwkv_rule(model):
    result = model.generate(
        PROMPT[:5], max_new_tokens=40, presence_penalty=-2, frequency_penalty=1.5, penalty_decay=0.6, **GREEDY
    )
    logits, counts = oracle.logits(tensors(NAME), PROMPT[:5] + result.token_ids)[4:], {}
    assert len(set(result.token_ids)) < 35
    for row, token in zip(logits, result.token_ids, strict=False):
        row[list(counts)] -= [-2 + 1.5 * count for count in counts.values()]
        assert row.argmax() == token
        counts = {key: 0.6 * count for key, count in counts.items()}
        counts[token] = counts.get(token, 0) + 1


def test_seeds(model):
    runs = [
        model.generate(PROMPT, max_new_tokens=20, stop_tokens=(), seed=s).token_ids
        for s in (1, 1, 2**40, None, None)
    ]
    assert runs[0] == runs[1] and len(set(map(tuple, runs))) == 4


def test_settings_compile_nothing_and_lengths_share_programs(compilations):
    model = zoo.random(zoo.RWKVConfig("4", 77, 1, 8, 8))
    compilations.clear()
    assert model.generate([1], max_new_tokens=2).compile_seconds > 0
    assert compilations
    compilations.clear()
    for settings in [
        {"temperature": 0},
        {"temperature": 0.3, "seed": 2**62},
        {"max_new_tokens": 300, "stop_tokens": ()},
        {"top_k": 4, "top_p": 0.5, "min_p": 0.1, "presence_penalty": 1, "logit_bias": {3: 1}},
    ]:
        result = model.generate([1, 2, 3], **settings)
        assert model.generate(state=result.state, **settings).compile_seconds == 0
    assert not compilations
    for length in [*range(1, 140), *range(140, 3000, 97)]:
        model.generate([1] * length, max_new_tokens=1)
    assert len(compilations) == 4


def test_leaving_a_stream_or_interrupting_leaves_the_model_usable(model):
    state, endless = model.prefill(PROMPT), {"max_new_tokens": 10**9, **GREEDY}
    stream = model.stream(state=state, **endless)
    assert next(stream).token_ids == [WANT["greedy"][0]]
    stream.close()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        model.generate(state=state, **endless)
    signal.signal(signal.SIGALRM, previous)
    assert model.generate(state=state, max_new_tokens=48, **GREEDY).token_ids == WANT["greedy"].tolist()


def test_threads_can_share_a_model(model):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: model.generate(PROMPT, max_new_tokens=48, **GREEDY), range(8))
    assert [r.token_ids for r in results] == [WANT["greedy"].tolist()] * 8


def test_score(model):
    logprobs = WANT["logits"] - np.logaddexp.reduce(WANT["logits"], -1, keepdims=True)
    want = logprobs[np.arange(95), PROMPT[1:]]
    whole, short = model.score([bytes(PROMPT).decode(), PROMPT[:4]])
    assert (whole.token_ids, short.token_ids) == (PROMPT[1:], PROMPT[1:4])
    assert_close(whole.logprobs, want)
    assert short.perplexity == pytest.approx(np.exp(-want[:3].mean()), rel=1e-4)
    assert_close(model.score(PROMPT[30:], context=PROMPT[:30]).logprobs, want[29:])
    first, second = model.score([PROMPT[3:5], PROMPT[:5]], context=[PROMPT[:3], ""])
    assert_close(np.concatenate([first.logprobs, second.logprobs]), want[[2, 3, 0, 1, 2, 3]])
    with pytest.raises(zoo.ZooError, match="nothing to score"):
        model.score("a")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": [256]}, "256, out of range"),
        ({"prompt": [1.5]}, "integer token ids"),
        ({"prompt": b"bytes"}, "integer token ids"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"temperature": [1, 1]}, "2 entries for 1"),
        ({"top_p": 0}, "top_p must be"),
        ({"top_p": 1.1}, "top_p must be"),
        ({"top_k": 1.5}, "top_k must be a whole"),
        ({"max_new_tokens": -1}, "max_new_tokens must be"),
        ({"penalty_decay": 2}, "penalty_decay must be"),
        ({"seed": 2**70}, "seed must be"),
        ({"stop": [""]}, "non-empty"),
        ({"stop_tokens": [999]}, "stop_tokens has the id 999"),
        ({"logit_bias": {999: 1}}, "logit_bias has the id 999"),
        ({"logit_bias": {1: np.inf}}, "finite number or -inf"),
        ({"logit_bias": dict.fromkeys(range(256), -np.inf)}, "bans every token"),
        ({"max_tokens": 1}, "Did you mean 'max_new_tokens'"),
        ({"tau": 0.4}, "'tau' is not a setting of RWKV-7"),
        ({"state": "file.pth"}, "zoo.load_state"),
    ],
)
def test_bad_arguments_are_refused_at_once(model, settings, message):
    with pytest.raises(zoo.ZooError, match=message):
        model.stream(**{"prompt": "a"} | settings)


def test_ids_work_without_a_tokenizer():
    model = zoo.load(RWKV / "v7-random.pth", dtype="float32")
    assert model.generate(PROMPT, max_new_tokens=3, **GREEDY).token_ids == WANT["greedy"][:3].tolist()
    for call in (lambda: model.generate("text"), lambda: model.generate([1], stop="x")):
        with pytest.raises(zoo.ZooError, match="tokenizer"):
            call()


def test_a_state_from_another_model_is_refused():
    first, second = zoo.random("rwkv7-tiny", 0), zoo.random("rwkv7-tiny", 1)
    with pytest.raises(zoo.ZooError, match="another model"):
        second.generate([1], state=first.init_state())


@pytest.mark.parametrize("shape", [(256, 128), (3, 512, 128)])
def test_non_finite_logits_are_an_error(model, shape):
    broken = jax.tree.map(lambda x: x.at[..., 5, 5].set(np.nan) if x.shape == shape else x, model)
    for call in (broken.generate, broken.score):
        with pytest.raises(zoo.ZooError, match="non-finite"):
            call("abc")


def test_a_batch_without_states_cannot_be_continued():
    model = load("v7-random")
    states = [result.state for result in model.generate(["a", "b"], max_new_tokens=1)]
    with pytest.raises(zoo.ZooError, match="keep_state=True"):
        model.generate("c", state=states)


def test_decoding_in_strides_gives_the_same_tokens_and_states(model):
    """As a GPU does, with no loop whose length is data."""
    strided, greedy = model.replace(kernels=Kernels(stride=4)), WANT["greedy"].tolist()
    assert strided.generate(PROMPT, max_new_tokens=47, **GREEDY).token_ids == greedy[:47]
    for settings in ({"stop": "e"}, {"stop_tokens": [101], "logprobs": 2}):
        ours, theirs = (
            m.generate([PROMPT, [1]], max_new_tokens=[150, 3], keep_state=True, **LETTERS | settings)
            for m in (strided, model)
        )
        for a, b in zip(ours, theirs, strict=True):
            assert (a.token_ids, a.stop_reason) == (b.token_ids, b.stop_reason)
            assert_close(a.state.memory.wkv, b.state.memory.wkv)


def test_a_block_of_strides_that_a_stop_string_cuts_is_redone_for_every_row(model, monkeypatch):
    monkeypatch.setattr("zoo.decoding.generation._SHORT_BLOCK_SECONDS", 1e3)
    settings = LETTERS | {"max_new_tokens": 40}
    first, second = model.generate([PROMPT, [1]], **settings)
    stop = next(x for x in (first.text[at : at + 4] for at in range(8, 30)) if x not in second.text)
    found = model.replace(kernels=Kernels(stride=4)).generate([PROMPT, [1]], stop=stop, **settings)
    assert [x.text for x in found] == [first.text.partition(stop)[0], second.text]
