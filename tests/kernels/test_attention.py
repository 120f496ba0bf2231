import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import attend, row_max
from tests.support import kernels
from tests.support.attention import inputs, oracle
from tests.support.cpu import before_a_guard_page, needs_cpu_kernels

CASES = [(1, 1, 64), (1, 70, 128), (37, 300, 64), (300, 777, 128)]


@pytest.mark.parametrize("case", CASES)
def test_the_plain_forms(case):
    arguments = inputs(*case, np.float32)
    np.testing.assert_allclose(attend(*arguments), oracle(*arguments), rtol=0, atol=2e-5)
    mapped = jax.vmap(lambda q: attend(q, *arguments[1:]))(arguments[0][None])
    np.testing.assert_allclose(mapped[0], oracle(*arguments), rtol=0, atol=2e-5)


@needs_cpu_kernels
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("case", CASES)
def test_the_cpu_kernel_stays_inside_the_cache(case, dtype):
    q, keys, values, *rest = inputs(*case, dtype)
    got = attend(q, before_a_guard_page(keys), before_a_guard_page(values), *rest, "numba")
    want = oracle(q, keys, values, *rest)
    assert np.linalg.norm(got - want) < 2**-7 * np.linalg.norm(want)  # bfloat16 has 8 bits.


@pytest.mark.parametrize("backend", ["xla", pytest.param("numba", marks=needs_cpu_kernels)])
def test_unused_cache_is_not_read(backend):
    q, keys, values, store, first, last = inputs(5, 100, 64, jnp.bfloat16)
    padding = [(0, 0)] * 3 + [(0, 9000), (0, 0)]
    long_keys, long_values = (np.pad(x, padding) for x in (keys, values))
    long_values[:, :, :, 4096:] = np.nan
    got = attend(q, long_keys, long_values, store, first, last, backend)
    np.testing.assert_allclose(got, attend(q, keys, values, store, first, last, backend), rtol=0, atol=1e-5)


def test_memory_grows_with_the_length_and_not_its_square():
    def scratch(length):
        x, cache, ends = (
            jnp.zeros((1, length, 4, 16)),
            jnp.zeros((1, 1, 2, length, 16)),
            jnp.arange(length)[None],
        )
        both = jax.value_and_grad(lambda x, cache: attend(x, cache, cache, 0, 0 * ends, ends).var(), (0, 1))
        return jax.jit(both).lower(x, cache).compile().memory_analysis().temp_size_in_bytes

    assert scratch(16384) < 5 * scratch(4096)


def test_row_max():
    x = np.float32([[-3, -2, -np.inf], [-1, 0, -0.0], [5, np.inf, -7], [1e-30, -1e30, 1e-31]])
    np.testing.assert_array_equal(row_max(x), x.max(-1, keepdims=True))


def test_cudnn_gets_the_same_attention_to_compute(monkeypatch):
    """JAX's own form of the same call stands in for it."""
    library, calls = jax.nn.dot_product_attention, []
    monkeypatch.setattr(
        jax.nn,
        "dot_product_attention",
        lambda *a, implementation, **k: calls.append(implementation) or library(*a, **k),
    )
    kernels.check_attention("cudnn", 6, 64, 64)
    assert calls == ["cudnn"]
