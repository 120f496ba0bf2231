import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from pallas_kernels.cpu import cpu_features
from zoo.layers.kernels import Forms, Kernels
from zoo.placement import compiler

CONFIG = zoo.RWKVConfig("7", 2048, 4, 512, 2048, 8, 0, 32, 32, 32, 32)
LARGEST_MATRIX = 2 * 512 * 2048


def scratch_bytes(model, rows):
    def decode(model, state):
        def step(_, carry):
            logits, state = model.forward(*carry)
            return logits.argmax(-1), state

        return jax.lax.fori_loop(0, state.length[0], step, (jnp.zeros((rows, 1), int), state))

    state = model.init_state(rows)
    memory = zoo.jit(decode).lower(model, state).compile().memory_analysis()
    return memory.temp_size_in_bytes - sum(x.nbytes for x in jax.tree.leaves(state))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_decoding_on_a_cpu_copies_no_matrix(dtype):
    assert scratch_bytes(zoo.random(CONFIG, dtype=dtype, kernels="xla", device="cpu"), 1) < LARGEST_MATRIX / 2


@pytest.mark.skipif("avx512bf16" not in cpu_features(), reason="needs AVX-512 BF16")
def test_nor_does_a_batch_on_the_cpu_kernels():
    assert (
        scratch_bytes(zoo.random(CONFIG, dtype="bfloat16", kernels="numba", device="cpu"), 2)
        < LARGEST_MATRIX / 2
    )


def test_options_that_xla_has_dropped_are_left_out(monkeypatch):
    cpu = jax.devices("cpu")[0]
    assert compiler.compiler_options.__wrapped__(cpu)
    monkeypatch.setitem(compiler._OPTIONS["cpu"], "xla_no_such_option", 1)
    assert compiler.compiler_options.__wrapped__(cpu) == {}


def test_jit_nests_in_any_transformation():
    cube = zoo.jit(lambda x, n: x**n, static_argnums=1)
    assert cube(2.0, 3) == 8 and jax.grad(cube)(2.0, 3) == 12
    assert jax.jit(lambda: cube(2.0, 3))() == 8


def test_unrolled_layers_give_the_same_logits():
    model = zoo.random("rwkv7-tiny")
    unrolled = model.replace(kernels=Kernels(decode=Forms(unroll_layers=True)))
    state = model.forward([[1, 2], [3, 4]])[1]
    ours, theirs = (jax.tree.leaves(m.forward([[5], [6]], state)) for m in (unrolled, model))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-4)
