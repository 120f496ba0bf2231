import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.support import (
    GREEDY,
    NAMES,
    RWKV,
    assert_close,
    divergence,
    expected,
    load,
    oracle,
    tensors,
    write,
)
from tests.support.checkpoints import random_tensors

each_version = pytest.mark.parametrize("name", NAMES)
each_recurrence = pytest.mark.parametrize("name", ["v4-random", "v6-random", "v7-random"])


@pytest.mark.parametrize("name", [*NAMES, "v6-random-state", "v7-random-state"])
def test_matches_the_rwkv_package(name):
    model, want = load(name.removesuffix("-state")), expected(name)
    state = zoo.load_state(RWKV / f"{name}.pth", model) if name.endswith("state") else None
    assert model.config.version == name[1:].partition("-")[0].replace("_", ".")
    assert_close(model.forward(want["tokens"][None], state)[0][0], want["logits"])
    result = model.generate(want["tokens"], state=state, max_new_tokens=48, **GREEDY)
    assert result.token_ids == want["greedy"].tolist()


@each_version
def test_the_oracle_matches_the_rwkv_package(name):
    want = expected(name)
    assert_close(oracle.logits(tensors(name), want["tokens"]), want["logits"], 5e-5)


@pytest.mark.parametrize("version", ["4", "5.0", "5.1", "5.2", "6", "7"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"layers": 1, "width": 24, "heads": 1, "vocab": 31, "ranks": (1, 1, 1, 1)},
        {"layers": 11, "width": 30, "heads": 5, "vocab": 300, "ffn": 30, "ranks": (30, 6, 30, 2)},
    ],
)
def test_odd_sizes(version, sizes, tmp_path):
    weights, tokens = random_tensors(version, **sizes), np.arange(21) * 7 % 31
    for name in weights:  # At full gain, 11 layers turn the weights' last bit into 1e-4.
        weights[name] /= sizes["layers"] if name.endswith(("output.weight", "ffn.value.weight")) else 1
    model = zoo.load(write(weights, tmp_path / "m.safetensors"))
    assert model.config.version == version
    assert_close(model.forward(tokens[None])[0][0], oracle.logits(weights, tokens))


@each_version
def test_a_sequence_can_be_split_anywhere(name):
    model, want, state, pieces = load(name), expected(name), None, []
    for piece in np.split(want["tokens"], [1, 2, 7, 48, 49, 54, 95]):
        logits, state = model.forward(piece[None], state)
        pieces.append(logits[0])
    assert_close(np.concatenate(pieces), want["logits"])
    assert state.length.tolist() == [96]


@each_recurrence
def test_padding_may_lie_anywhere(name):
    model, want, at = load(name), expected(name), np.arange(40)
    mask = np.stack([at < 23, at >= 9, at % 3 != 0, at < 0])
    tokens = np.where(mask, want["tokens"][mask.cumsum(1) - 1], -1)
    logits, state = model.forward(tokens, mask=mask)
    lengths = mask.sum(1)
    for row, length in enumerate(lengths):
        assert_close(logits[row][mask[row]], want["logits"][:length])
    after, _ = model.forward(want["tokens"][lengths, None], state)
    assert_close(after[:, 0], want["logits"][lengths])
    jax.tree.map(np.testing.assert_array_equal, state[3], model.init_state())


@each_recurrence
@pytest.mark.parametrize("form", ["scan", "chunked"])
def test_packed_segments_do_not_see_each_other(name, form):
    model, want = load(name), expected(name)
    model = model.replace(kernels=type(model.kernels)(prefill=type(model.kernels.prefill)(wkv=form)))
    lengths = [5, 1, 10, 19, 3]
    at, segments = np.concatenate([np.arange(n) for n in lengths]), np.repeat([7, 2, 7, 0, 1], lengths)
    at, segments, mask = np.insert(at, 9, 0), np.insert(segments, 9, 99), np.insert(at >= 0, 9, False)
    logits, state = model.forward(want["tokens"][None, at], mask=mask[None], segment_ids=segments[None])
    assert_close(logits[0][mask], want["logits"][at][mask])
    assert_close(model.forward(want["tokens"][None, 3:4], state)[0][0, 0], want["logits"][3])


@each_recurrence
def test_jit_and_vmap(name):
    model, want = load(name), expected(name)
    tokens = np.stack([want["tokens"][:20], want["tokens"][20:40]])
    for jit in (jax.jit, zoo.jit):
        assert_close(jit(lambda m, t: m.forward(t))(model, tokens)[0][0], want["logits"][:20])
    assert_close(jax.jit(lambda: model.forward(tokens)[0])()[0], want["logits"][:20])
    for length in (1, 20):
        mapped = jax.vmap(lambda row: model.forward(row[None])[0][0])(tokens[:, :length])
        assert_close(mapped[0], want["logits"][:length])
        assert_close(mapped[1], oracle.logits(tensors(name), tokens[1, :length]))


@pytest.mark.parametrize(("version", "length"), [("4", 18), ("5.0", 5), ("6", 18), ("7", 18), ("7", 1)])
def test_gradients_match_finite_differences(version, length, tmp_path):
    weights, tokens = random_tensors(version), np.arange(length) * 5
    direction = {name: x / 4 for name, x in random_tensors(version, seed=1).items()}
    model = zoo.load(write(weights, tmp_path / "m.safetensors"))
    tangent = zoo.load(write(direction, tmp_path / "d.safetensors")).params
    probe = np.random.default_rng(0).standard_normal((length, 256), np.float32)

    def loss(params):
        return (model.replace(params=params).forward(tokens[None])[0][0] * probe).sum()

    def moved(step):
        return (
            oracle.logits(
                {n: np.float64(x) + step * np.float64(direction[n]) for n, x in weights.items()}, tokens
            )
            * probe
        ).sum()

    grads = jax.jit(jax.grad(loss))(model.params)
    slope = sum(
        np.vdot(np.float64(g), t) for g, t in zip(*map(jax.tree.leaves, (grads, tangent)), strict=True)
    )
    assert slope == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-3)


@pytest.mark.thorough
def test_padding_keeps_gradients_finite():
    model, mask = load("v7-random", "bfloat16"), np.arange(20)[None] < 11
    tokens = np.where(mask, 65, -1)
    grads = jax.grad(lambda m: (m.forward(tokens, mask=mask)[0] * mask[..., None]).sum())(model)
    assert all(np.isfinite(np.float32(g)).all() for g in jax.tree.leaves(grads))
    assert np.float32(grads.params.blocks.time.key.values).any()


@each_recurrence
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_stay_close(name, dtype):
    model, want = load(name, dtype), expected(name)
    logits, state = model.forward(want["tokens"][None])
    assert model.dtype.name == dtype
    assert {x.dtype.name for x in jax.tree.leaves((logits, state.memory))} == {"float32"}
    assert divergence(logits[0], want["logits"]) < 1e-3


def test_v4_survives_ten_thousand_repeats(tmp_path):
    weights = random_tensors("4")
    weights["blocks.0.att.key.weight"] *= 300  # exp(k) alone would overflow.
    weights["blocks.0.att.time_decay"][::2] = -20
    model = zoo.load(write(weights, tmp_path / "m.safetensors"))
    assert np.isfinite(model.generate([7] * 10_000, max_new_tokens=1).logits).all()


def test_v4_in_float16_beyond_its_range(tmp_path):
    weights, tokens = random_tensors("4", layers=3), np.arange(12)
    weights["blocks.0.ffn.key.weight"] *= 1000  # Hidden units and the residual reach millions.
    model = zoo.load(write(weights, tmp_path / "m.safetensors"), dtype="float16")
    want = oracle.logits(weights, tokens)
    assert divergence(model.forward(tokens[None])[0][0], want) < 1e-3
    assert divergence(model.forward(tokens[None, :1])[0][0], want[:1]) < 1e-3


def test_a_checkpoint_may_hold_its_tuned_state(tmp_path):
    model = zoo.load(write(tensors("v6-random") | tensors("v6-random-state"), tmp_path / "m.safetensors"))
    want = expected("v6-random-state")
    assert_close(model.forward(want["tokens"][None])[0][0], want["logits"])
    with pytest.raises(zoo.ZooError, match="tuned state"):
        model.forward([[1, 2]], segment_ids=[[0, 1]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": [1, 2]}, r"\[batch, time\]"),
        ({"tokens": [[1.0]]}, "integers"),
        ({"tokens": [[1, 2], [3]]}, "equally long"),
        ({"tokens": [[256]]}, "256, out of range"),
        ({"tokens": [[-1]]}, "-1, out of range"),
        ({"tokens": [[1]], "mask": [[True, True]]}, "mask has the shape"),
        ({"tokens": [[1]], "state": "x"}, "must be a zoo.State"),
    ],
)
def test_forward_refuses(arguments, message):
    with pytest.raises(zoo.ZooError, match=message):
        load("v7-random").forward(**arguments)


def test_forward_checks_the_state_s_shapes():
    model = load("v7-random")
    with pytest.raises(zoo.ZooError, match="another model"):
        model.forward([[1]], load("v6-random").init_state())
    with pytest.raises(zoo.ZooError, match="2 row"):
        model.forward([[1]], model.init_state(2))


def test_a_traced_id_out_of_range_poisons_only_its_row():
    logits, _ = jax.jit(load("v7-random").forward)(jnp.array([[256], [-1], [3]]))
    assert np.isnan(logits).all((1, 2)).tolist() == [True, True, False]


def test_two_loads_share_compiled_programs(compilations):
    run = jax.jit(lambda model: model.hidden(np.ones((1, 2), int))[0])
    run(load("v4-random"))
    again = zoo.load(RWKV / "v4-random.pth", tokenizer="bytes")
    compilations.clear()
    assert run(again).shape == (1, 2, 64)
    assert not compilations


def test_random_models_depend_on_their_seed():
    first, same, other = (zoo.random("rwkv7-tiny", seed).forward([[1, 2]])[0] for seed in (0, 0, 1))
    assert np.array_equal(first, same) and not np.allclose(first, other)
    with pytest.raises(zoo.ZooError, match="rwkv7-0.4b"):
        zoo.random("rwkv9")
