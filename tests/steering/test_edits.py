import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.support import GREEDY, assert_close, load, oracle, tensors
from tests.support.edit import edits, orthonormal
from tests.support.glm import FP8, glm
from tests.support.transformer import CASES, EXACT, SETTINGS, WEIGHTS, Oracle, dense, tiny
from zoo.layers.kernels import Kernels
from zoo.layers.steering import Ablation, Steering
from zoo.models import Network, family_of, preset

TOKENS = np.array([list(b"Directions")])
modes = pytest.mark.parametrize("mode", [0, 1], ids=["outputs", "layers"])


@modes
@pytest.mark.parametrize("name", ["v4-random", "v7-random"])
def test_rwkv_matches_float64(name, mode):
    edit = edits(load(name).config)[mode]
    model, want = edit.on(load(name)), oracle.logits(tensors(name), TOKENS[0], edit)
    assert_close(model.forward(TOKENS)[0][0], want)
    assert_close(
        model.activations(TOKENS, layers=[-1, 0, 0])[:, 0, -1, 0],
        [edit.seen[max(edit.seen)], *[edit.seen[0]] * 2],
    )


@modes
@pytest.mark.thorough
def test_alodlm_is_edited_in_every_pass(mode):
    edit, case = edits(tiny().config)[mode], CASES[0]
    model, exact, prompt = edit.on(tiny()), Oracle(WEIGHTS, 1, 3, 4, edit), case["prompt_ids"]
    given = {key: case[key] for key in SETTINGS} | {"max_new_tokens": 12}
    result = model.generate(prompt, **given)
    assert {key: getattr(result, key) for key in EXACT} == exact.decode(prompt, **given)
    empty = dict.fromkeys(itertools.product(range(5), range(4)), ())
    logits, _, _ = zip(*exact.passes(prompt, range(len(prompt)), empty, {}), strict=True)
    assert_close(zoo.forward_depths(model, [prompt])[0].logits[:, 0], logits)
    assert_close(model.activations([prompt])[:, 0, :, 0], [edit.seen[layer] for layer in range(5)])


@pytest.mark.parametrize("make", [dense, lambda: glm("glm4")])
def test_the_streams_are_orthogonal_to_what_was_removed(make):
    directions = orthonormal(2, 24)
    assert np.abs(make().ablate(directions).activations(TOKENS) @ directions.T).max() < 1e-5


@pytest.mark.parametrize("make", [lambda: load("v7-random"), dense, tiny, lambda: glm("glm5_next")])
def test_ablation_that_is_off_leaves_no_trace(make):
    model = make()
    on = model.ablate(orthonormal(1, model.config.width)).steer(np.ones(model.config.width))
    plain, off, on = (
        jax.jit(zoo.Model.forward).lower(m, TOKENS) for m in (model, on.ablate(None).steer(None), on)
    )
    assert plain.as_text() == off.as_text() != on.as_text()
    assert len(jax.tree.leaves(plain.args_info)) == len(jax.tree.leaves(model.params)) + 1
    assert "steering" in on.as_text(debug_info=True) and "steering." not in plain.as_text(debug_info=True)


@pytest.mark.parametrize("shape", ["rwkv7-0.1b", "smollm2-135m", "glm5-mid"])
def test_one_direction_adds_under_two_percent_to_a_step(shape):
    """A loop's body counts once, and the head is left out, so this is the share of a layer."""
    config = preset(shape)
    if shape.startswith("glm"):
        config = dataclasses.replace(config, mixers=("delta",), routed=(False,), drafts=False, index=None)
    config = dataclasses.replace(config, vocab_size=2)
    params = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32), family_of(config).specs(config)
    )

    def cost(steering):
        network = Network(params, config, Kernels(), steering)
        state = jax.eval_shape(lambda n: n.init_state(np.zeros((1, 2), np.uint32), 16), network)
        found = zoo.jit(Network.advance).lower(network, TOKENS[:, :1], state).cost_analysis()
        return np.array([found["flops"], found["bytes accessed"]])

    ratios = cost(Steering(Ablation(jnp.ones((1, config.width)), jnp.float32(1)))) / cost(Steering())
    assert (ratios > 1).all() and (ratios <= 1.02).all()


def test_a_sweep_compiles_once_and_traced_edits_have_gradients(compilations):
    model = load("v4-random")
    width = model.config.width

    @jax.jit
    def loss(model, direction, scale):
        return (
            model.ablate(direction, scale=scale, orthonormalize=True)
            .steer(direction, layers=0, scale=scale)
            .forward(TOKENS)[0]
            .var()
        )

    def run(seed):
        direction = orthonormal(1, width, seed=seed)[0].astype(np.float32)
        model.ablate(direction, scale=seed).generate("x", max_new_tokens=2)
        return loss(model, direction, np.float32(seed / 4))

    run(0)
    compilations.clear()
    assert len({float(run(seed)) for seed in (1, 2, 3)}) == 3 and not compilations
    direction = orthonormal(1, width)[0].astype(np.float32)
    up, down = (loss(model, direction, np.float32(0.5 + e)) for e in (0.01, -0.01))
    np.testing.assert_allclose(jax.grad(loss, 2)(model, direction, 0.5), (up - down) / 0.02, rtol=2e-2)


def test_a_state_belongs_to_its_steering(tmp_path):
    model = load("v4-random")
    v, w = orthonormal(2, model.config.width)
    steered = model.ablate(v)
    state = steered.prefill("abc")
    zoo.save_state(state, tmp_path / "state")
    steered.save(tmp_path / "model")
    again = zoo.load(tmp_path / "model")
    continued = again.generate(state=zoo.load_state(tmp_path / "state", again), max_new_tokens=5, **GREEDY)
    assert continued.token_ids == steered.generate("abc", max_new_tokens=5, **GREEDY).token_ids
    for other in (model, model.ablate(w), model.ablate(v, scale=0.5), steered.steer(w), model.steer(v)):
        with pytest.raises(zoo.ZooError, match="another steering"):
            other.generate(state=state)
        with pytest.raises(zoo.ZooError, match="another steering"):
            zoo.load_state(tmp_path / "state", other)
    with pytest.raises(zoo.ZooError, match="another steering"):
        steered.generate(state=model.forward(TOKENS)[1])


def test_folding_unties_and_makes_another_model():
    ablated = dense("qwen3-tied").ablate(orthonormal(2, 24), scale=2)
    folded = ablated.fold()
    assert_close(folded.forward(TOKENS)[0], ablated.forward(TOKENS)[0])
    for other in (folded, folded.ablate(orthonormal(2, 24), scale=2)):
        with pytest.raises(zoo.ZooError, match="another model"):
            other.generate("b", state=dense("qwen3-tied").init_state(1, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: load("v7-random"), "norm follows its embedding"),
        (tiny, "between its passes"),
        (lambda: glm("glm4"), "norm follows each sublayer"),
        (lambda: glm(FP8.name), "exact in FP8"),
        (lambda: dense("qwen3", "bfloat16"), "exact in bfloat16"),
    ],
)
def test_folding_that_would_not_be_exact_is_refused(make, message):
    model = make()
    with pytest.raises(zoo.ZooError, match=message):
        model.ablate(orthonormal(1, model.config.width)).fold()
    with pytest.raises(zoo.ZooError, match="pass through no matrix"):
        edits(model.config)[1].on(model).fold()
