"""The ops that have GPU kernels, each on a given backend against float64."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import zoo
from pallas_kernels import Home, attend, head_peaks, matmuls, remix
from tests.support import attention, oracle, write
from tests.support.checkpoints import random_tensors
from zoo.layers.experts import Experts, ExpertSizes, mix_experts
from zoo.layers.kernels import Forms, Kernels
from zoo.models import preset
from zoo.weights import BlockScaled, ByInput, Dense, Packed, stacked

KINDS = ("int8",), ("int8", 1, 32), ("fp8", 128, 128), ("int4", 1, 32), ("int4", 1, 128), ("by input",)


def forms(backend, mesh=None):
    return Forms(*[backend] * 10, mesh=mesh)


def on(backend, model):
    return replace(model, kernels=Kernels(*[forms(backend, model.kernels.mesh)] * 2))


def assert_close_in_16_bits(got, wanted, roundings=1):
    """bfloat16 has 8 bits. Each row is judged alone."""
    errors, sizes = (np.linalg.norm(x, axis=-1) for x in (got - wanted, wanted))
    assert (errors <= roundings * 2**-7 * sizes).all(), (errors / sizes).max()


def check_products(backend, rows, *shapes):
    rng = np.random.default_rng(rows)
    xs = [rng.standard_normal((rows, n)).astype(jnp.bfloat16) for _, n in shapes]
    stacks = [rng.standard_normal((2, *shape)).astype(jnp.bfloat16) for shape in shapes]
    homes = [Home(stack, np.uint32(1)) for stack in stacks]
    got = matmuls(list(map(np.float32, xs)), [stack[1] for stack in stacks], homes, backend=backend)
    for y, x, stack in zip(got, xs, stacks, strict=True):
        np.testing.assert_allclose(y, np.float64(x) @ np.float64(stack[1]).T, rtol=0, atol=1e-3)


def check_attention(backend, length, capacity, size):
    arguments = attention.inputs(length, capacity, size, jnp.bfloat16)
    assert_close_in_16_bits(attend(*arguments, backend), attention.oracle(*arguments), roundings=3)


def check_remix(backend, tokens, width):
    rng = np.random.default_rng(0)
    x, scores, writes, y = (
        rng.standard_normal((tokens, *s), np.float32) for s in ((4, width), (16,), (4,), (width,))
    )
    c = np.exp(np.float64(3 * scores)).reshape(-1, 4, 4)
    c = c / c.sum(2, keepdims=True) + 1e-6
    for axis in [1] + [2, 1] * 19:
        c /= c.sum(axis, keepdims=True) + 1e-6
    directions = np.linalg.qr(rng.standard_normal((width, 2)))[0].T
    removed, kept = (np.float32(directions), np.float32(1.5)), np.eye(width) - 1.5 * directions.T @ directions
    for edits, wanted in (
        ((), c.mT @ x + writes[..., None] * y[:, None]),
        ((removed,), c.mT @ x + writes[..., None] * (y @ kept)[:, None]),
        ((None, removed), (c.mT @ x + writes[..., None] * y[:, None]) @ kept),
    ):
        got = remix(x, 3 * scores, writes, y, *edits, rounds=20, eps=1e-6, backend=backend)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5)


def check_experts(backend, tokens, count=3, width=256):
    """The third token is padding."""
    rng, sizes = np.random.default_rng(0), ExpertSizes(count, 2, width, 8, 2.5, True)
    stack = jax.tree.map(
        lambda spec: rng.uniform(spec.low, spec.high, spec.shape).astype(spec.dtype(jnp.bfloat16)),
        stacked(2, Experts.specs(sizes, width)),
    )
    x, real = rng.standard_normal((tokens, width), np.float32), np.arange(tokens) != 2
    mixed = jax.jit(
        lambda p, x: mix_experts(p, jnp.int32(1), x, real[None], sizes, 1.5, Forms(experts=backend))
    )
    p = jax.tree.map(lambda w: np.float64(w[1]), stack)

    def expert(weights, x):
        gate, up = np.minimum(weights.gate.values @ x, 1.5), np.clip(weights.up.values @ x, -1.5, 1.5)
        return weights.down.values @ (up * gate / (1 + np.exp(-gate)))

    def token(x):
        scores = 1 / (1 + np.exp(-p.router @ x))
        best = np.argsort(scores + p.router_bias)[-2:]
        routed = sum(scores[i] * expert(jax.tree.map(lambda w, i=i: w[i], p.routed), x) for i in best)
        return 2.5 * routed / scores[best].sum() + expert(p.shared, x)

    assert_close_in_16_bits(
        mixed(stack, x[None])[0][real], np.array([token(row) for row in x[real]]), roundings=2
    )


def held(kind, outputs, inputs, layers=2):
    """A stack of random matrices, and its values in float64. `kind` is a name, and perhaps a block."""
    rng, (name, *block), shape = np.random.default_rng(0), kind, (layers, outputs, inputs)
    if name in ("dense", "by input"):
        values = (rng.standard_normal(shape) / inputs**0.5).astype(jnp.bfloat16)
        return (Dense(values) if name == "dense" else ByInput(values.mT)), np.float64(values)
    height, width = block or (1, inputs)
    scales = rng.uniform(0.5, 2, (layers, -(-outputs // height), -(-inputs // width))) / inputs**0.5 / 64
    scales = scales.astype(jnp.bfloat16 if name == "int4" else np.float32)
    spread = np.float64(scales).repeat(height, 1).repeat(width, 2)[:, :outputs, :inputs]
    if name == "int4":
        codes, columns = rng.integers(16, size=shape), rng.uniform(8, 16, (layers, inputs)).astype(np.float32)
        words = (codes.reshape(layers, outputs, -1, width // 8, 8) << 4 * np.arange(8)).sum(-1).mT
        return Packed(words.astype(np.int32), scales, columns), (codes - 8) * spread * columns[:, None]
    codes = rng.integers(-128, 128, shape, np.int8)
    if name == "fp8":  # Every code but NaN.
        codes = np.where(codes & 127 == 127, 1, codes).view(jnp.float8_e4m3fn)
    return BlockScaled(codes, scales, (height, width)), np.float64(codes) * spread


def check_held_products(backend, rows, *cases):
    """Each case is a kind, outputs and inputs. Half the inputs are zero."""
    from pallas_kernels.product import mosaic

    stacks, exact = zip(*(held(*case) for case in cases), strict=True)
    rng = np.random.default_rng(rows)
    xs = [np.float32(rng.standard_normal((rows, n)).clip(0).astype(jnp.bfloat16)) for *_, n in cases]
    homes = [Home(stack, np.uint32(1)) for stack in stacks]
    got = matmuls(xs, [home.read() for home in homes], homes, backend=backend)
    for y, x, w, stack in zip(got, xs, exact, stacks, strict=True):
        assert mosaic.suits(rows, stack)
        # int4 rounds its scaled inputs and weights. The others' products are exact.
        assert_close_in_16_bits(y, x @ w[1].T, roundings=1 if isinstance(stack, Packed) else 2**-8)


def check_peaks(backend, rows, kind, vocab, width):
    """The bias bans a whole tile."""
    rng, (stack, exact) = np.random.default_rng(0), held(kind, vocab, width, layers=1)
    x, bias = 4 * rng.standard_normal((rows, width)).astype(jnp.bfloat16), rng.random(vocab, np.float32)
    bias[:64] = -np.inf
    best, entropy = head_peaks(np.float32(x), stack.part(0), bias, backend=backend)
    logits = np.float64(x) @ exact[0].T
    np.testing.assert_array_equal(best, (logits + bias).argmax(1))
    np.testing.assert_allclose(entropy, stats.entropy(special.softmax(logits, 1), axis=1), rtol=0, atol=1e-4)


def check_fused_layers(backend, length, edit=None, width=256, by_input=False):
    """A token at a time, with padding after the first."""
    tensors = random_tensors("7", width=width, heads=width // 64, ffn=width, vocab=16, ranks=(32, 96, 32, 64))
    tensors = {name: x.astype(jnp.bfloat16) for name, x in tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        model = on(backend, zoo.load(write(tensors, Path(folder) / "model.safetensors"), kernels="xla"))
    if by_input:
        channel = model.params.blocks.channel
        blocks = replace(
            model.params.blocks, channel=replace(channel, value=ByInput(channel.value.values.mT))
        )
        model = model.replace(params=replace(model.params, blocks=blocks))
    model, tokens = edit.on(model) if edit else model, np.arange(length) % 16
    step, state, logits = jax.jit(zoo.Model.forward), model.init_state(), []
    for token in tokens:
        y, state = step(model, token[None, None], state, mask=np.array([[True]]))
        logits.append(y[0, 0])
        if len(logits) == 1:
            _, state = step(model, token[None, None], state, mask=np.array([[False]]))
    assert_close_in_16_bits(np.array(logits), oracle.logits(tensors, tokens, edit), roundings=2)


def small_models():
    """The smallest shapes that reach every kernel."""
    glm, looped = (
        preset("glm5-tiny"),
        replace(preset("alodlm-1.7b"), layers=2, loop_start=0, loop_end=1, max_depth=2),
    )
    sizes = {"vocab_size": 256, "width": 512, "ffn_width": 256}
    return {
        "rwkv": zoo.RWKVConfig("7", 64, 1, 256, 512, 4, 0, 32, 32, 32, 32),
        "rwkv5": zoo.RWKVConfig("5.1", 64, 1, 128, 128, 2),
        "rwkv6": zoo.RWKVConfig("6", 64, 1, 128, 128, 2, 32, 32),
        "alodlm": replace(looped, heads=2, kv_heads=2, head_size=64, mask_token_id=255, **sizes),
        "glm": replace(
            glm, mixers=("delta",), routed=(True,), drafts=False, latent=None, index=None,
            delta=replace(glm.delta, size=128), experts=ExpertSizes(2, 1, 256, 128, 2.5, True), **sizes
        ),
    }  # fmt: skip


def check_models(backend, names=("rwkv", "alodlm", "glm"), rows=1, **options):
    """A prefill and a step, against plain JAX in float32."""
    tokens = np.random.default_rng(0).integers(64, size=(rows, 3))
    for name in names:
        make = partial(zoo.random, small_models()[name], kernels="xla", quantize=options.get("quantize"))
        model = on(backend, make(dtype="bfloat16", **options))
        first, state = model.forward(tokens[:, :2], model.init_state(rows, 32))
        got = np.concatenate([first, model.forward(tokens[:, 2:], state)[0]], 1)
        assert_close_in_16_bits(got, np.asarray(make().forward(tokens)[0]), roundings=3)
