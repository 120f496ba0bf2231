"""With no TPU: its kernel in the interpreter, and every family lowered for v5e and v6e."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from tests.support.offline_gpu import abstract, empty_state
from tests.support.offline_steps import decoding
from tests.support.recurrence import check, check_gradient
from zoo.layers.kernels import Forms, Kernels
from zoo.models import Network, preset

pytestmark = [
    pytest.mark.gpu_offline,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2"),
]


@pytest.mark.parametrize(("length", "low_rank", "size"), [(150, True, 64), (20, True, 128), (20, False, 64)])
def test_the_recurrence_matches_float64_without_a_race(length, low_rank, size, capfd):
    check("interpret-tpu", length, low_rank, size=size, heads=2)
    assert "RACE" not in capfd.readouterr().out


def test_so_does_its_gradient():
    check_gradient(20, backend="interpret-tpu")


@pytest.mark.parametrize("kind", ["TPU v5 lite", "TPU v6 lite"])
@pytest.mark.parametrize(
    "shape",
    [
        "rwkv4-1.5b",
        "rwkv5-1.5b",
        "rwkv6-1.6b",
        "rwkv7-1.5b",
        "qwen3-1.7b",
        "alodlm-8b",
        "glm4-9b",
        "glm4.7-flash",
        "glm5.3-flash",
    ],
)
def test_prefill_and_decode_lower(shape, kind):
    network = replace(abstract(preset(shape), "xla"), kernels=Kernels(prefill=Forms(wkv="tpu")))
    prefill = Network.advance, network, np.zeros((2, 512), np.int32), empty_state(network, 2, 8192)
    function, *arguments, _ = decoding(network, 2)
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        texts = [
            jax.jit(partial(f)).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
            for f, *args in (prefill, (function, *arguments, np.int32(1)))
        ]
    assert ("tpu_custom_call" in texts[0]) == bool(network.family.recurrence(network.config))
    assert not any("callback" in text for text in texts)
