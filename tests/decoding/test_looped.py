import itertools
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import log_softmax
from scipy.stats import chisquare

import zoo
from tests.support import FIXTURES, assert_close
from tests.support.transformer import CASES, EXACT, SETTINGS, TINY, WEIGHTS, Oracle, edited, tiny
from zoo.decoding.looped.picture import Picture

TRACE = dict(np.load(FIXTURES / "alodlm/trace.npz"))
STORY = CASES[0]


def settings(case):
    return {key: case[key] for key in SETTINGS}


def exact(result):
    return {key: getattr(result, key) for key in EXACT}


def check(result, case):
    assert exact(result) == {key: case[key] for key in EXACT} and result.text == case["text"]
    assert_close(result.first_pass_halt_probabilities, case["first_pass_halt_probabilities"], 1e-4)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_originals_cases_alone_and_streamed(case):
    check(tiny().generate(case["prompt_ids"], **settings(case)), case)
    pieces = list(tiny().stream(case["prompt_ids"], **settings(case)))
    check(pieces[-1].result, case)
    assert "".join(piece.text for piece in pieces) == case["text"]
    if case["chat"]:
        reply = tiny().chat(case["prompt"], thinking=case["thinking"] or None, **settings(case))
        thought = f"<think>\n{reply.reasoning}\n</think>\n\n" if case["thinking"] else ""
        assert (reply.token_ids, thought + reply.text) == (case["token_ids"], case["text"])


@pytest.mark.parametrize(("mode", "window"), [("entropy", 16), ("entropy", 4), ("left1", 16)])
@pytest.mark.thorough
def test_the_originals_cases_in_batches(mode, window):
    cases = [case for case in CASES if (case["mode"], case["window_size"]) == (mode, window)]
    columns = {key: [case[key] for case in cases] for key in SETTINGS} | {"mode": mode}
    for result, case in zip(
        tiny().generate([case["prompt_ids"] for case in cases], **columns), cases, strict=True
    ):
        check(result, case)


def test_the_trace():
    model, prompt = tiny(), TRACE["prompt_ids"]
    state = model.prefill(prompt)
    stores = [(0, 1), *((layer, d) for d in range(1, 5) for layer in (1, 2)), (3, 1), (4, 1)]
    for (store, (layer, d)), (c, cached) in itertools.product(
        enumerate(stores), [("k", state.memory.keys), ("v", state.memory.values)]
    ):
        assert_close(
            cached[store, 0, :, : len(prompt)].swapaxes(0, 1), TRACE[f"prefill_{c}_layer{layer}_store{d}"]
        )

    depths, _ = zoo.forward_depths(model, TRACE["step1_ids"][None], state)
    assert_close(depths.logits[0, 0], TRACE["step1_logits"][0])
    assert_close(depths.halting[0, 0], TRACE["step1_hazards"][0], 1e-4)

    result, seen = model.generate(state=state, max_new_tokens=64, logprobs=528), set()
    for slot, (step, depth) in enumerate(zip(result.commit_steps, result.exit_depths, strict=True)):
        if step <= 3:
            positions = TRACE[f"step{step}_positions"][TRACE[f"step{step}_masked_rows"]]
            row = positions.tolist().index(len(prompt) + slot)
            assert TRACE[f"step{step}_exit_depths"][row] == depth
            top = result.logprobs[slot].top
            assert_close(
                [top[i] for i in range(528)], log_softmax(TRACE[f"step{step}_logits"][depth - 1, row])
            )
            seen.add(step)
    assert seen == {1, 2, 3}


def test_the_oracle_matches_the_original():
    for case in CASES:
        assert Oracle(WEIGHTS, 1, 3, 4).decode(case["prompt_ids"], **settings(case)) == {
            k: case[k] for k in EXACT
        }


@pytest.mark.parametrize(("start", "end", "depth", "mode"), [(0, 5, 3, "entropy"), (2, 5, 2, "left1")])
@pytest.mark.thorough
def test_other_shapes(start, end, depth, mode, tmp_path):
    loop = {"loop_start": start, "loop_end": end, "max_depth": depth, "gate_init_pi": [1 / depth] * depth}
    weights = WEIGHTS | {"depth_bias": WEIGHTS["depth_bias"][:depth]}
    folder = edited(TINY, tmp_path, "alodlm_config.json", **loop)
    save_file(
        {name: weights[name] for name in ("net.weight", "net.bias", "depth_bias")}, folder / "exit_gate.pt"
    )
    model, oracle, prompt = zoo.load(folder), Oracle(weights, start, end, depth), STORY["prompt_ids"]
    for q, tau in ((0.0, 0.4), (0.45, 0.9), (0.9, 0.2)):
        given = settings(STORY) | {"mode": mode, "q": q, "tau": tau, "window_size": 5, "max_new_tokens": 30}
        assert exact(model.generate(prompt, **given)) == oracle.decode(prompt, **given)

    empty = dict.fromkeys(itertools.product(range(5), range(depth)), ())
    logits, halting, _ = zip(*oracle.passes(prompt, range(len(prompt)), empty, {}), strict=True)
    depths, state = jax.jit(zoo.forward_depths)(model, np.array([prompt]))
    assert_close(depths.logits[:, 0], logits)
    assert_close(depths.halting[:, 0], halting, 1e-4)
    assert_close(model.forward([prompt])[0][0], logits[-1])
    jax.tree.map(assert_close, state, model.forward([prompt])[1])


@pytest.mark.thorough
def test_a_long_decode_outgrows_its_first_cache():
    given = settings(STORY) | {"max_new_tokens": 200, "tau": 3.0}
    prompt = STORY["prompt_ids"] * 8
    result = tiny().generate(prompt, stop_tokens=(), **given)
    assert result.state.capacity == 512 and result.state.length == len(prompt) + 200
    assert exact(result) == exact(tiny().generate([prompt, [1] * 300], stop_tokens=(), **given)[0])


def test_states_and_stop_strings():
    model, prompt = tiny(), STORY["prompt_ids"]
    check(model.generate(prompt[9:], state=model.prefill(prompt[:9]), **settings(STORY)), STORY)
    cut = model.generate(prompt, stop="d ant", **settings(STORY))
    assert (cut.text, cut.token_ids, cut.stop_reason) == (
        "Once upon a time the re",
        STORY["token_ids"][:7],
        "stop",
    )
    assert cut.outer_steps == max(cut.commit_steps) and len(cut.exit_depths) == 7
    assert model.generate(state=cut.state).text.startswith(" went to the")
    # At q=1 and tau=0 every step runs every pass, so the cache is what a prefill would give.
    for stop in (None, "time"):
        full = model.generate(prompt, q=1, tau=0, max_new_tokens=9, stop=stop)
        assert full.recurrent_passes == 4 * full.outer_steps
        assert_close(full.logits, model.forward([prompt + full.token_ids])[0][0, -1])


@pytest.mark.parametrize("stop", [" took", " sea"])
def test_the_state_at_a_stop_string_does_not_depend_on_block_lengths(stop, monkeypatch):
    results = []
    for seconds in (0, 1e9):
        monkeypatch.setattr("zoo.decoding.generation._SHORT_BLOCK_SECONDS", seconds)
        results.append(tiny().generate(STORY["prompt_ids"], stop=stop, tau=0))
    assert results[0].stop_reason == "stop" and exact(results[0]) == exact(results[1])
    assert_close(results[0].logits, results[1].logits)


def test_a_state_suits_only_its_own_loop(tmp_path):
    shifted = {"loop_start": 0, "loop_end": 2}
    with pytest.raises(zoo.ZooError, match="another model"):
        zoo.load(TINY, config=shifted).generate(state=tiny().prefill(STORY["prompt_ids"]))
    tiny().save(tmp_path)
    with pytest.raises(zoo.ZooError, match="saved with loop_start 1 and loop_end 3"):
        zoo.load(tmp_path, config=shifted)


def test_a_chat_never_builds_on_a_decoded_cache():
    messages = [{"role": "user", "content": "Add two and five."}]
    first = tiny().chat(messages)
    messages += [{"role": "assistant", "content": "<think>\n\n</think>\n\n" + first.text}, messages[0]]
    fresh, resumed = (tiny().chat(messages, state=s, max_new_tokens=20) for s in (None, first.state))
    assert (exact(resumed), resumed.prompt_tokens) == (exact(fresh), fresh.prompt_tokens)


@pytest.mark.thorough
def test_sampling_draws_from_the_committing_pass():
    logits = np.float64(TRACE["step1_logits"][0, 0])
    best = np.argsort(-logits)[:4]
    given = {"mode": "left1", "max_new_tokens": 1, "temperature": 9.0, "top_k": 4, "stop_tokens": ()}
    state = tiny().prefill(TRACE["prompt_ids"])
    drawn = [r.token_ids[0] for r in tiny().generate([[]] * 256, state=state, seed=0, **given)]
    assert (
        chisquare([drawn.count(i) for i in best], 256 * np.exp(log_softmax(logits[best] / 9))).pvalue > 1e-3
    )
    assert [tiny().generate(state=state, seed=i, **given).token_ids[0] for i in range(5)] == drawn[:5]


def test_new_thresholds_compile_nothing(compilations):
    tiny().chat("Count from three to nine.")
    compilations.clear()
    for q, tau in ((0, 0.1), (0.9, 2)):
        tiny().chat(
            "Count from three to nine.", q=q, tau=tau, max_new_tokens=33, temperature=q, position_penalty=q
        )
    assert not compilations


def test_a_prompt_that_just_fits():
    for budget in (3, None):
        assert tiny().generate([5] * 509, max_new_tokens=budget, stop_tokens=()).generated_tokens == 3


@pytest.mark.parametrize(
    ("prompt", "given", "message"),
    [
        ([1], {"mode": "left2"}, "mode must be"),
        ([1], {"q": 1.1}, "q must be"),
        ([1], {"tau": np.inf}, "tau must be"),
        ([1], {"position_penalty": -1}, "position_penalty must be"),
        ([1], {"window_size": 0}, "window_size must be"),
        ([[1], [2]], {"window_size": [2, 3]}, "share one window_size"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens of 1 or more"),
        ([1], {"presence_penalty": 1}, "not a setting of ALoDLM"),
        ([], {}, "prompt is empty"),
        ([528], {}, "out of range"),
        ([1] * 509, {"max_new_tokens": 4}, "509 tokens, and max_new_tokens is 4, which makes 513.* 512"),
        ([1] * 512, {}, "512 tokens.* holds 512"),
    ],
)
def test_bad_requests(prompt, given, message):
    with pytest.raises(zoo.ZooError, match=message):
        tiny().generate(prompt, **given)


def test_the_picture():
    picture = Picture(["a", "<b>", "\x1b\n", "d"], steps=[1, 2, 1, 3], depths=[1, 4, 2, 12])
    assert repr(picture).splitlines()[1:] == ["step   1 │a¹░\\x1b\\n²", "step   2 │<b>⁴", "step   3 │d¹²"]
    assert re.sub("\x1b\\[\\d+m", "", picture.text(colour=True)) == repr(picture) != picture.text(colour=True)
    assert "&lt;b&gt;" in picture._repr_html_() and "<b>" not in picture._repr_html_()
    assert "Once¹ upon¹" in repr(tiny().generate(STORY["prompt_ids"]).draw())
