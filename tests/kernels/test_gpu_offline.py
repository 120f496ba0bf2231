"""The GPU code, checked with no GPU: interpreted, lowered for CUDA, and compiled for named cards.

Each check has its own process. The interpreter keeps state after an error, and Mosaic keeps the
first architecture that it compiles for. With ZOO_REQUIRE_GPU_OFFLINE set, a skip is a failure.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import jax
import pytest

from tests.support.offline_gpu import CARDS
from tests.support.offline_steps import GIGABYTES, SHAPES

pytestmark = pytest.mark.gpu_offline
KERNEL_CARDS = "A100", "L4", "H100"


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("ZOO_REQUIRE_GPU_OFFLINE") else pytest.skip)(reason)


def run(*arguments, module="offline_gpu"):
    require(jax.__version_info__ >= (0, 11, 2), "needs jax 0.11.2, and so Python 3.12")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    command = [sys.executable, "-m", f"tests.support.{module}", *arguments]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    )
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


@pytest.mark.parametrize("check", ["interpret", "interpret_models"])
def test_the_interpreter_finds_the_right_values_and_no_race(check):
    assert "RACE" not in run(check)


@pytest.fixture
def triton():
    if jax.__version_info__ >= (0, 12):
        pytest.skip("jax-triton needs jax 0.11")
    require(find_spec("jax_triton"), "needs the triton extra")


def test_tritons_interpreter_finds_the_right_values_and_gradients(triton):
    assert "Error" not in run("interpret_triton")


def test_it_lowers_for_cuda():
    assert "mosaic_gpu" in run("lower")


@pytest.fixture
def compilers():
    require(find_spec("jax_cuda13_plugin") or find_spec("jax_cuda12_plugin"), "needs jax-cuda13-plugin")
    require(shutil.which("ptxas"), "needs ptxas")


@pytest.mark.parametrize("card", KERNEL_CARDS)
def test_tritons_kernels_compile(card, triton, compilers):
    counts = re.findall(r"^(\d+)$", run("compile_triton", card), re.M)
    assert len(counts) == 2 and "0" not in counts


@pytest.mark.parametrize(
    ("card", "shape"),
    [
        pytest.param(card, shape, marks=() if (card, shape) == ("A100", "alodlm-8b") else pytest.mark.slow)
        for card in CARDS
        for shape in SHAPES
    ],
)
def test_a_released_shape_decodes_without_copies_or_waits(card, shape, compilers):
    for line in re.findall("^{.*", run(card, shape, module="offline_steps"), re.M):
        found = json.loads(line)
        assert found["copies"] == [] or card == "T4"  # Plain JAX copies a state, and unpacks for many rows.
        assert found["callbacks"] == 0
        assert found["waits"] == 0 or shape == "alodlm-8b"  # Its passes depend on the data.
        assert found["total GB"] < GIGABYTES[card]


def test_alodlm_8b_fits_an_a100_at_8192_tokens_and_copies_no_cache(compilers):
    found = re.findall(r"total=(\d+) scratch=(\d+) callbacks=(\d+)", run("alodlm"))
    assert len(found) == 2
    keys = 84 * 8 * 8192 * 128 * 2
    for total, scratch, callbacks in found:
        assert int(total) < 0.75 * 40e9 and int(scratch) < keys and callbacks == "0"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("packing", "axes"),
    [("fp8", '{"model": 8}'), ("int4", '{"model": 4}'), ("fp8", '{"expert": 4, "model": 2}')],
)
@pytest.mark.parametrize("backend", ["xla", "overlapped"])
def test_glm_5_3_flash_fits_its_h100s_and_gathers_no_weights(packing, axes, backend, compilers):
    report = run(packing, axes, backend, module="offline_layouts")
    decode, prefill = re.findall(r"tokens=(\d+) total=(\d+) largest=(\d+) kernels=(\d+)", report)
    for tokens, total, largest, launches in (map(int, decode), map(int, prefill)):
        assert total < 0.75 * 80e9 and largest <= 8 * 4096 * tokens  # The tokens' vectors.
        assert (launches > 0) == (backend != "xla")


@pytest.mark.parametrize("card", KERNEL_CARDS)
def test_a_model_compiles_and_decodes_without_copies(card, compilers):
    report, (major, minor, *_) = run("compile_for", card), CARDS[card]
    assert set(re.findall(r"for '(sm_\d+)a?'", report)) == {f"sm_{major}{minor}"}
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
    one, many = (tuple(map(int, x)) for x in re.findall(r"scratch=(\d+) launches=(\d+)", report))
    layer_of_state = 8 * 64 * 64 * 4  # Of one sequence. The smallest square matrix is four times this.
    assert one[0] < layer_of_state and many[0] < 16 * layer_of_state
    assert one[1] == 2 * 5 + 1
