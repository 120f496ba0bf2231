import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.support import GREEDY, assert_close
from tests.support.glm import expected, glm
from zoo.decoding import drafted
from zoo.layers.cache import map_caches
from zoo.models import preset
from zoo.placement.compiler import Program

WANT = expected()
PROMPT, TRUTH = WANT["tokens"].tolist(), np.concatenate([WANT["tokens"], WANT["greedy"]])


@pytest.mark.thorough
def test_rollback_for_every_count_accepted_and_every_offset_in_a_pool(monkeypatch):
    """Row r's drafts are right for exactly r % 4 tokens. It starts at the offset r // 4."""
    propose, right, starts = drafted.propose, np.arange(16) % 4, 101 + np.arange(16) // 4

    def injected(network, state, *arguments):
        true = jnp.asarray(TRUTH).at[state.length[:, None] + 1 + jnp.arange(3)].get(mode="clip")
        wrong = np.arange(3) == right[:, None]
        return ((true + wrong) % 320).astype(jnp.int32), propose(network, state, *arguments)[1]

    monkeypatch.setattr(drafted, "propose", injected)
    monkeypatch.setattr(
        drafted, "_decode", Program(lambda *a, drafts, top: drafted._decode_block(*a, drafts=drafts, top=top))
    )
    model, prompts = glm(), [TRUTH[:n] for n in starts]
    results = model.generate(prompts, max_new_tokens=12, draft_tokens=3, keep_state=True, **GREEDY)
    for result, start, count in zip(results, starts, right, strict=True):
        assert result.token_ids == TRUTH[start : start + 12].tolist()
        assert result.accepted_tokens == 12 * count // (count + 1)
        assert result.acceptance_rate == result.accepted_tokens / result.drafted_tokens

        def used(cache, length=start + 11):  # The draft block's cache is one token behind.
            return cache.keys[:, :, :, : length // cache.span]

        read = model.prefill(TRUTH[: start + 12])
        jax.tree.map(assert_close, *(map_caches(used, state.memory) for state in (result.state, read)))
        assert_close(result.state.hidden, read.hidden)


def test_plain_decoding_matches_transformers():
    assert glm().generate(PROMPT, max_new_tokens=24, **GREEDY).token_ids == WANT["greedy"].tolist()


@pytest.mark.parametrize("mixer", ["attention", "indexed"])
def test_drafts_change_nothing_but_the_speed(mixer):
    """Plain decoding's distribution has a test of its own, and with one seed the tokens are the same."""
    changes = {"mixers": (mixer,), "routed": (False,), "context": 300, "streams": None, "delta": None}
    if mixer == "attention":
        changes |= {"latent": None, "index": None, "head_size": 16, "rope_size": 8}
    config = dataclasses.replace(preset("glm5-tiny"), **changes)
    model = zoo.random(config, tokenizer="bytes")
    few = {"logit_bias": dict.fromkeys(b"abc", 9.0), "logprobs": 1, "seed": 5}
    for settings in [
        {"temperature": 0},
        {"temperature": 2, "top_k": 3, "frequency_penalty": 0.3, "penalty_decay": 0.9},
        {"temperature": 3, "top_k": 3, "stop": ["abca", "ccb"]},
        {"temperature": 1.5, "stop_tokens": range(30)},
        {"temperature": 2, "top_k": 3, "max_new_tokens": [295, 0]},
    ]:
        plain, fast = (
            model.generate(["Hello", "x"], draft_tokens=k, keep_state=True, **few | settings) for k in (0, 2)
        )
        for a, b in zip(plain, fast, strict=True):
            assert (a.token_ids, a.text, a.stop_reason) == (b.token_ids, b.text, b.stop_reason)
            assert_close([x.logprob for x in a.logprobs], [x.logprob for x in b.logprobs])
            assert_close(a.logits, b.logits)
            assert a.state.length == b.state.length
    assert 0.2 < fast[0].to_dict()["acceptance_rate"] < 1


def test_a_model_without_the_block_refuses():
    with pytest.raises(zoo.ZooError, match="needs a NextN block"):
        glm("glm4").generate([1], draft_tokens=1)
