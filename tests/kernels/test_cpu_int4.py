import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from pallas_kernels import Home, matmul
from tests.support import divergence
from tests.support.cpu import before_a_guard_page, needs_avx2
from tests.support.quantised import unpacked
from zoo.weights import Packed

pytestmark = needs_avx2


def check(rows, outputs, groups, extreme=False):
    """Inputs that int8 holds exactly."""
    rng = np.random.default_rng(rows)
    values = rng.integers(-(2**31), 2**31, (2, outputs, 4, groups), np.int32)
    x = rng.integers(-127, 128, (rows, groups, 32))
    x[..., 5] = 127
    if extreme:
        values[...], x[...], values[:, 1::2] = -1, -127, 0
    x = np.float32(
        x * 2.0 ** rng.integers(-3, 3, (rows, groups, 1)) * (rng.random((rows, groups, 1)) < 0.9)
    ).reshape(rows, -1)
    scales = (rng.standard_normal((2, outputs, groups)) / 999).astype(jnp.bfloat16)
    stack = Packed(
        before_a_guard_page(values), before_a_guard_page(scales), np.ones((2, 32 * groups), np.float32)
    )
    got = matmul(x, stack.part(1), Home(stack, 1), backend="numba")
    np.testing.assert_allclose(got, x @ unpacked(stack)[1].T, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(("rows", "outputs", "groups"), [(1, 16, 8), (4, 144, 18), (7, 272, 33)])
def test_ragged_products_stay_inside_their_buffers(rows, outputs, groups):
    check(rows, outputs, groups)
    check(rows, outputs, groups, extreme=True)


def test_many_threads():
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(lambda _: check(7, 272, 33), range(40)))) == 40


def test_a_model_takes_it_in_16_bits_and_stays_close(monkeypatch):
    monkeypatch.setattr("zoo.placement.choice._SMALL_MODEL_BYTES", 0)
    config = dataclasses.replace(zoo.models.preset("qwen3-tiny"), width=256, ffn_width=288)
    model, wide = (zoo.random(config, dtype=dtype, quantize="int4") for dtype in ("bfloat16", "float32"))
    assert (model.kernels.decode.quantised, wide.kernels.decode.quantised) == ("numba", "xla")
    tokens = np.arange(9)[None]
    assert 0 < divergence(model.forward(tokens)[0], wide.forward(tokens)[0]) < 1e-3
