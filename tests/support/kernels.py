"""The ops that have GPU kernels, each on a given backend against float64."""

import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import zoo
from pallas_kernels import Home, attend, matmuls, remix
from tests.support import attention, oracle, write
from tests.support.checkpoints import random_tensors
from zoo.layers.experts import Experts, ExpertSizes, mix_experts
from zoo.layers.kernels import Forms, Kernels
from zoo.weights import BlockScaled, stacked


def on(backend, model):
    forms = Forms(*[backend] * 6)
    return replace(model, kernels=Kernels(forms, forms))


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
    wanted = c.mT @ x + writes[..., None] * y[:, None]
    got = remix(x, 3 * scores, writes, y, rounds=20, eps=1e-6, backend=backend)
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


def check_int8_product(backend, outputs, inputs):
    rng = np.random.default_rng(0)
    x, scales = (
        rng.standard_normal((1, inputs)).astype(jnp.bfloat16),
        rng.random((2, outputs, 1), np.float32) / 99,
    )
    stack = BlockScaled(rng.integers(-127, 128, (2, outputs, inputs), np.int8), scales, (1, inputs))
    (y,) = matmuls([np.float32(x)], [stack.part(1)], [Home(stack, np.uint32(1))], backend=backend)
    np.testing.assert_allclose(
        y, np.float64(x) @ np.float64(stack.values[1]).T * scales[1].T, rtol=0, atol=1e-3
    )


def check_fused_layers(backend, length, edit=None, width=256):
    """A token at a time, with padding after the first."""
    tensors = random_tensors("7", width=width, heads=width // 64, ffn=width, vocab=16, ranks=(32, 96, 32, 64))
    tensors = {name: x.astype(jnp.bfloat16) for name, x in tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        model = on(backend, zoo.load(write(tensors, Path(folder) / "model.safetensors"), kernels="xla"))
    model, tokens = edit.on(model) if edit else model, np.arange(length) % 16
    step, state, logits = jax.jit(zoo.Model.forward), model.init_state(), []
    for token in tokens:
        y, state = step(model, token[None, None], state, mask=np.array([[True]]))
        logits.append(y[0, 0])
        if len(logits) == 1:
            _, state = step(model, token[None, None], state, mask=np.array([[False]]))
    assert_close_in_16_bits(np.array(logits), oracle.logits(tensors, tokens, edit), roundings=2)
