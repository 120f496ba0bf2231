"""The GPU code, checked with no GPU: interpreted, lowered for CUDA, and compiled for named cards.

Each check has its own process. The interpreter keeps state after an error, and Mosaic keeps the
first architecture that it compiles for. With ZOO_REQUIRE_GPU_OFFLINE set, a skip is a failure.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import jax
import pytest

from tests.support.offline_gpu import CARDS

pytestmark = pytest.mark.gpu_offline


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


def test_the_interpreter_finds_the_right_values_and_no_race():
    assert "RACE" not in run("interpret")


def test_it_lowers_for_cuda():
    assert "mosaic_gpu" in run("lower")


@pytest.fixture
def compilers():
    require(find_spec("jax_cuda13_plugin") or find_spec("jax_cuda12_plugin"), "needs jax-cuda13-plugin")
    require(shutil.which("ptxas"), "needs ptxas")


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
def test_glm_5_3_flash_fits_its_h100s_and_gathers_no_weights(packing, axes, compilers):
    total, largest = re.search(
        r"total=(\d+) largest=(\d+)", run(packing, axes, module="offline_layouts")
    ).groups()
    assert int(total) < 0.75 * 80e9 and int(largest) <= 8 * 4096  # One token's vectors.


@pytest.mark.parametrize("card", CARDS)
def test_a_model_compiles_and_decodes_without_copies(card, compilers):
    report, (major, minor, *_) = run("compile", card), CARDS[card]
    assert set(re.findall(r"for '(sm_\d+)a?'", report)) == {f"sm_{major}{minor}"}
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
    one, many = (tuple(map(int, x)) for x in re.findall(r"scratch=(\d+) launches=(\d+)", report))
    layer_of_state = 8 * 64 * 64 * 4  # Of one sequence. The smallest square matrix is four times this.
    assert one[0] < layer_of_state and many[0] < 16 * layer_of_state
    assert one[1] == 2 * 5 + 1
