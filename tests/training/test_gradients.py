from functools import partial

import jax
import numpy as np
import pytest

import zoo
from tests.support import FIXTURES, RWKV, assert_close, load, oracle, tensors
from tests.support.glm import TINY as GLM
from tests.support.transformer import DENSE, TINY
from zoo.convert.checkpoint import find_checkpoint
from zoo.exporting.conversion import convert
from zoo.layers.kernels import Forms
from zoo.layers.steering import Hooks
from zoo.models.alodlm.objective import Noise, objective
from zoo.training import Batch, combine, loss, split


def packed(*examples, padding=3):
    tokens = np.concatenate([*examples, np.zeros(padding, int)])
    segments = np.repeat([*range(1, len(examples) + 1), 0], [*map(len, examples), padding])
    return Batch(np.int32(tokens[None]), segments[None] > 0, np.int32(segments[None]))


def gradient(model, function, folder, format):
    """The loss and its statistics, and the gradient under the names that the original tools use."""
    trainable, frozen = split(model, "full")
    value, slopes = zoo.jit(jax.value_and_grad(lambda x, frozen: function(combine(x, frozen)), has_aux=True))(
        trainable, frozen
    )
    combine(slopes, jax.tree.map(np.zeros_like, frozen)).save(folder / "slopes")
    convert(folder / "slopes", out := folder / f"out.{format}", format=format)
    files = [out, *out.glob("exit_gate.pt")]
    return value, {
        name: np.array(x.view()) for file in files for name, x in find_checkpoint(file).tensors().items()
    }


@pytest.mark.parametrize(
    ("name", "source", "keep"),
    [
        ("rwkv4", RWKV / "transformers", False),
        ("qwen3", DENSE / "qwen3-tied", True),
        pytest.param("glm5_next", GLM, False, marks=pytest.mark.long),
    ],
)
def test_packed_gradients_match_autograd_on_separate_examples(name, source, keep, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.layers.cross_entropy._PIECE", 96)
    want = np.load(FIXTURES / f"gradients/{name}.npz")
    function = partial(loss, batch=packed(want["first"], want["second"]), keep_products=keep)
    (value, _), slopes = gradient(zoo.load(source, dtype="float32"), function, tmp_path, "hf")
    assert_close(value, want["loss"], 1e-5)
    assert (want["summaries"][:, 0] > 0).mean() > 0.5
    for key, summary in zip(want["names"], want["summaries"], strict=True):
        x = slopes[key].ravel()
        found = [np.linalg.norm(x), *np.random.default_rng(0).standard_normal((4, x.size)) @ x]
        np.testing.assert_allclose(found, summary, rtol=0, atol=1e-3 * summary[0] + 1e-7, err_msg=key)


@pytest.mark.parametrize("name", ["v6-random", "v7-random"])
def test_rwkv_gradients_match_differences_in_float64(name, tmp_path):
    rng, weights = np.random.default_rng(0), {key: np.float64(x) for key, x in tensors(name).items()}
    examples = rng.integers(256, size=14), rng.integers(256, size=5)
    _, slopes = gradient(load(name), partial(loss, batch=packed(*examples)), tmp_path, "pth")

    def exact(weights):
        logits = np.concatenate([oracle.logits(weights, ids[:-1]) for ids in examples])
        targets = np.concatenate([ids[1:] for ids in examples])
        return (np.logaddexp.reduce(logits, 1) - logits[range(len(targets)), targets]).mean()

    for key in (key for key in slopes if not key.startswith("blocks.") or key.startswith("blocks.1.")):
        step = 1e-6 * rng.standard_normal(weights[key].shape)
        high, low = (exact(weights | {key: weights[key] + sign * step}) for sign in (1, -1))
        assert abs(slopes[key].ravel() @ step.ravel() - (high - low) / 2) <= 1e-9 * np.linalg.norm(
            slopes[key]
        ), key


def test_alodlm_gives_the_originals_loss_and_gradients(tmp_path):
    want = np.load(FIXTURES / "alodlm/loss.npz")
    segments = np.searchsorted(want["boundaries"], np.arange(len(want["ids"])), "right")
    batch = Batch(
        *(
            np.stack([x, 0 * x]).astype(x.dtype)
            for x in (np.int32(want["ids"]), want["labels"] >= 0, np.int32(segments))
        )
    )
    exits = np.where(np.arange(1, 5)[:, None] == want["exit_depth"], -1.0, 2.0)
    noise = Noise(
        *(np.stack([x, 0 * x], -2).astype(x.dtype) for x in (want["masked"] > 0, want["block_p"], exits))
    )

    def function(model):
        return objective(model.config, model.params, batch, noise, Forms(training="inputs"), Hooks())

    (value, statistics), slopes = gradient(zoo.load(TINY), function, tmp_path, "hf")
    assert len(statistics) == 8
    for name, x in (statistics | {"loss": value}).items():
        assert_close(x, want[name], 1e-4)
    slopes |= {f"exit_gate.{name}": slopes.pop(name) for name in ("net.weight", "net.bias", "depth_bias")}
    norms = [np.linalg.norm(slopes[name]) for name in want["grad_names"]]
    assert_close([*norms, np.linalg.norm(norms)], [*want["grad_norms"], want["grad_global_norm"]], 1e-4)
    for name in (name for name in want if name.startswith("grad.")):
        assert_close(slopes[name.removeprefix("grad.")], want[name], 1e-4)


def test_alodlm_masks_its_share_of_each_blocks_labelled_tokens():
    config = zoo.load(TINY).config
    batch = packed(np.arange(70), np.arange(30))
    batch = jax.tree.map(
        lambda x: x.repeat(400, 0), batch._replace(labelled=batch.labelled & (batch.tokens % 4 > 0))
    )
    masked, level, _ = map(np.asarray, jax.jit(partial(Noise.drawn, config))(batch, jax.random.key(0)))
    assert not (masked & ~batch.labelled).any()
    for block in np.split(np.arange(100), [24, 48, 70, 94]):
        assert (level[:, block] == level[:, block[:1]]).all()
        assert (
            masked[:, block].sum(1)
            == np.round(level[:, block[0]] * batch.labelled[0, block].sum(dtype=np.float32))
        ).all()
    assert np.abs(masked.mean(0)[batch.labelled[0]] - 0.5).max() < 0.1


@pytest.mark.parametrize("name", ["rwkv7-tiny", "qwen3-tiny"])
def test_the_loss_of_long_rows_is_that_of_forward_and_its_memory_is_linear(name):
    model, ids = zoo.random(name), np.random.default_rng(0).integers(256, size=1100)
    logits = np.float64(model.forward(ids[None, :-1])[0][0])
    assert_close(
        zoo.jit(loss)(model, packed(ids))[0],
        (np.logaddexp.reduce(logits, 1) - logits[range(1099), ids[1:]]).mean(),
        1e-5,
    )
    slope = zoo.jit(jax.grad(lambda *arguments: loss(*arguments)[0]))
    short, long = (
        slope.lower(model, packed(np.zeros(n), padding=0)).compile().memory_analysis().temp_size_in_bytes
        for n in (2048, 4096)
    )
    assert long <= 2.05 * short
