"""The 9-layer fixture is sensitive to the SwiGLU limit, each epsilon, the float32 tensors and the indexer."""

import dataclasses

import jax
import numpy as np
import pytest

import zoo
from tests.support import GREEDY, assert_close, divergence
from tests.support.cpu import needs_cpu_kernels
from tests.support.glm import FP8, TINY, TYPES, assert_matches, expected, glm
from zoo.layers.kernels import Kernels
from zoo.layers.pattern import run_pattern
from zoo.layers.timeline import Timeline
from zoo.models import Network, family_of, preset
from zoo.pytree import by_path


@pytest.mark.parametrize("name", [*TYPES, TINY.name, FP8.name])
def test_it_matches_transformers(name):
    assert_matches(glm(name), expected(name))


@pytest.mark.parametrize("name", ["glm4_moe", "glm_moe_dsa"])
def test_decoding_matches_transformers(name):
    want = expected(name)
    assert (
        glm(name).generate(want["tokens"], max_new_tokens=24, **GREEDY).token_ids == want["greedy"].tolist()
    )


@pytest.mark.parametrize(("mode", "scale"), [("outputs", 1), ("outputs", 0.5), ("layers", 1)])
@pytest.mark.thorough
def test_ablations_match_transformers(mode, scale):
    model = glm().ablate(f"{TINY}.{mode}_k2.f32", per_layer=mode == "layers", scale=scale)
    assert_matches(model, expected(f"{TINY.name}.ablate_{mode}_s{scale}"))


def test_folding_matches_transformers():
    folded = glm().ablate(f"{TINY}.outputs_k2.f32", scale=0.5).fold()
    assert not jax.tree.leaves(folded.steering)
    assert_matches(folded, expected(f"{TINY.name}.ablate_outputs_s0.5"))
    jax.tree.map(np.testing.assert_array_equal, folded.params.draft, glm().params.draft)


def test_the_streams_match_transformers():
    want = expected(f"{TINY.name}.ablate_layers_s1")
    model, tokens = (
        glm().ablate(f"{TINY}.layers_k2.f32", per_layer=True),
        np.pad(want["tokens"], (0, 3))[None],
    )
    found = model.activations(tokens, mask=np.arange(104)[None] < 101, last=True)
    assert_close(found[:, 0, 0], want["last_streams"])


def test_any_split_and_padding():
    """Rows advance by 0 to 9 tokens a call, so calls end at every offset in a pool."""
    model, want, rng = glm(), expected(), np.random.default_rng(0)
    state, found = model.init_state(3, 101), [[], [], []]
    while (at := np.asarray(state.length)).min() < 101:
        mask = rng.random((3, 9)) < [[0.3], [0.6], [0.95]]
        mask &= at[:, None] + mask.cumsum(1) <= 101
        logits, state = model.forward(want["tokens"][at[:, None] + mask.cumsum(1) - 1], state, mask=mask)
        for row, own, real in zip(found, np.asarray(logits), mask, strict=True):
            row.extend(own[real])
    assert_close(found, [want["logits"]] * 3)


def test_packed_texts_count_their_own_pools():
    model, want = glm("glm5_next"), expected("glm5_next")
    lengths = [22, 2, 25, 34]
    tokens, segments = np.concatenate([want["tokens"][:n] for n in lengths]), np.repeat(range(4), lengths)
    logits, _ = model.forward(tokens[None], segment_ids=segments[None])
    assert_close(logits[0], np.concatenate([want["logits"][:n] for n in lengths]))


@pytest.mark.thorough
def test_a_cache_too_short_for_the_indexer_to_drop_anything_can_grow():
    model, want = glm("glm5_next"), expected("glm5_next")
    first, state = model.forward(want["tokens"][None, :14])
    second, _ = model.forward(want["tokens"][None, 14:], state.resized(61))
    assert_close(np.hstack([first, second])[0], want["logits"])


def test_the_draft_block():
    model, want = glm(), expected()
    tokens, empty = want["tokens"][None], model.init_state(1, 101)
    hidden, _ = model.hidden(tokens)

    @zoo.jit
    def drafts(network):
        timeline, draft = Timeline.of(empty.length + 1, None), network.family.drafting(network.config).draft
        config, params = network.config, network.params
        return network.head(
            draft(config, params, tokens[:, 1:], hidden[:, :-1], empty.memory, timeline, Kernels())[0]
        )

    assert_close(drafts(model.network)[0], want["nextn_logits"])


def test_sixteen_bits_keep_the_sensitive_tensors_and_fp8_stays_packed():
    narrow, wide = by_path(zoo.load(FP8).params), by_path(glm(FP8.name).params)
    for name in (
        "experts.router_bias",
        "ffn_site.connections.bias",
        "delta.decay_bias",
        "delta.log_decay_scale",
    ):
        np.testing.assert_array_equal(narrow[f"layers.{name}"], wide[f"layers.{name}"], strict=True)
    assert narrow["layers.delta.output.values"].dtype.name == "bfloat16"
    for params in (narrow, wide):
        assert params["layers.experts.routed.up.values"].dtype.name == "float8_e4m3fn"
    with pytest.raises(zoo.ZooError, match="float16"):
        zoo.load(TINY, dtype="float16")


def test_gradients_match_finite_differences():
    config = preset("glm5-tiny")
    every = dataclasses.replace(config.experts, count=2)  # A choice that flipped would be a jump.
    config = dataclasses.replace(
        config, mixers=("delta", "indexed"), routed=(False, True), experts=every, drafts=False
    )
    model, tokens = zoo.random(config), expected("glm")["tokens"][None, :20]
    loss = jax.jit(
        jax.value_and_grad(
            lambda p: jax.nn.log_softmax(jax.vmap(model.replace(params=p).forward)(tokens[None])[0])[
                ..., 5
            ].mean()
        )
    )
    _, grads = loss(model.params)
    slope = np.sqrt(sum(np.square(x).sum() for x in jax.tree.leaves(grads)))
    up, down = (
        loss(jax.tree.map(lambda x, g, e=e: np.asarray(x) + e * np.asarray(g) / slope, model.params, grads))[
            0
        ]
        for e in (2e-3, -2e-3)
    )
    np.testing.assert_allclose((up - down) / 4e-3, slope, rtol=2e-3)


@needs_cpu_kernels
def test_the_cpu_kernels_serve_it():
    config, replace = preset("glm5-tiny"), dataclasses.replace
    config = replace(
        config, mixers=("delta", "indexed"), routed=(False, True), drafts=False,
        delta=replace(config.delta, size=128), latent=replace(config.latent, rank=64),
        experts=replace(config.experts, count=3, active=3), index=replace(config.index, tokens=64),
    )  # fmt: skip
    result = zoo.random(config, dtype="bfloat16", kernels="numba").generate([*range(40)], max_new_tokens=9)
    assert (
        divergence(result.logits, zoo.random(config).forward([[*range(40), *result.token_ids]])[0][0, -1])
        < 2e-3
    )


@pytest.mark.parametrize("length", [1, 512])
def test_the_released_shape_lowers_and_takes_no_layer_of_experts_out(length):
    config = preset("glm5.3-flash")
    specs = family_of(config).specs(config)
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype(np.dtype("bfloat16"))), specs)
    network = Network(params, config, Kernels())
    state = jax.eval_shape(lambda n: n.init_state(np.zeros((1, 2), np.uint32), 2**17), network)
    traced = jax.jit(Network.advance).trace(network, np.zeros((1, length), np.int32), state)
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "tensor<42x288x2048x4096xbf16>" in text and "tensor<1x2048x4096xbf16>" in text
    assert "tensor<288x2048x4096" not in text and "tensor<131072x512" not in text
    assert state.memory.delta.matrices.size * 4 == 142_606_336
    assert (
        sum(x.size * 2 for x in (state.memory.cache.keys, state.memory.indexer.pools.keys)) == 13_056 * 2**17
    )


def test_a_pattern_runs_in_order_and_each_repeat_is_traced_once():
    rng = np.random.default_rng(0)
    for kinds in [preset("glm5.3-flash").kinds, *(rng.integers(2, size=12).tolist() for _ in range(3))]:
        traced = []

        def layer(kind, i, x, traced=traced):
            traced.append(kind)
            return (x * 31 + i * 7 + np.sum(kind == kinds[0])) % 9973  # noqa: B023

        want = 1
        for i, kind in enumerate(kinds):
            want = layer(kind, i, want, [])
        assert run_pattern(layer, kinds, np.int32(1)) == want
        assert len(traced) == 5 or len(kinds) == 12
