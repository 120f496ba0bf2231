import jax
import numpy as np
import pytest

import zoo
from zoo.layers.kernels import Forms
from zoo.models import family_of, preset
from zoo.placement import candidates, choice, trial, verdicts, workloads

BF16 = np.dtype("bfloat16")


class Card:
    platform, device_kind, compute_capability = "gpu", "A card", "8.0"


@pytest.fixture
def speedups(monkeypatch, tmp_path):
    """What each trial will find on a GPU, by op and length, or by op and another backend. The rest tie."""
    table = {}

    def speedup(trial, device):
        length = 256 if 256 in trial.sizes else 1
        found = table.get((trial.op, length) if trial.backend == "pallas" else (trial.op, trial.backend), 1.0)
        if isinstance(found, BaseException):
            raise found
        return float(found() if callable(found) else found)

    monkeypatch.setenv("ZOO_CACHE", str(tmp_path))
    monkeypatch.setattr(choice, "obstacle", lambda *_: None)
    monkeypatch.setattr(verdicts, "speedup", speedup)
    return table


def chosen(request="auto", shape="glm5.3-flash", card=None):
    config = preset(shape)
    return choice.choose_kernels(request, config, family_of(config).specs(config), BF16, card or Card())


def test_auto_keeps_a_kernel_only_where_its_trial_wins(speedups):
    speedups |= {("matmul", 1): 1.5, ("wkv", 1): 0.9, ("wkv", 256): 2, ("streams", 1): 9}
    kernels = chosen()
    assert kernels.decode == Forms(matmul="pallas", streams="pallas")
    assert kernels.prefill == Forms(matmul="pallas", wkv="pallas")


def test_a_named_backend_serves_though_slower_and_overlaps_from_hopper_on(speedups):
    hopper = Card()
    hopper.compute_capability = "9.0"
    assert chosen("pallas", "qwen3-1.7b", hopper).decode == Forms(matmul="overlapped", attention="overlapped")


@pytest.mark.parametrize(
    ("outcome", "reason"), [(0.0, "results differ"), (RuntimeError("no ptxas"), "no ptxas")]
)
def test_a_kernel_that_fails_is_never_used_and_the_others_are(speedups, outcome, reason):
    speedups |= {("matmul", 1): 2, ("streams", 1): outcome}
    with pytest.warns(UserWarning, match=f"streams.*{reason}"):
        assert chosen().decode == Forms(matmul="pallas")
    with pytest.raises(zoo.ZooError, match=f"streams.*{reason}"):
        chosen("pallas")


def test_verdicts_outlive_the_process_and_damaged_ones_are_rebuilt(speedups, tmp_path):
    speedups["matmul", 1] = 2
    chosen()
    speedups["matmul", 1] = 0.5
    assert chosen().decode.matmul == "pallas"
    for damage in (b"", b"\xff\x00", b"NaN"):
        for file in (tmp_path / "trials").iterdir():
            file.write_bytes(damage)
        assert chosen().decode.matmul == "xla"


def test_a_trial_that_crashes_is_not_repeated_and_one_that_is_interrupted_is(speedups, tmp_path):
    for fault in (KeyboardInterrupt(), MemoryError()):
        speedups["matmul", 1] = fault
        with pytest.raises((KeyboardInterrupt, zoo.ZooError)):
            chosen("pallas")
    left = {}
    speedups["matmul", 1] = lambda: (
        left.update({x: x.read_bytes() for x in (tmp_path / "trials").iterdir()}) or 2
    )
    assert chosen().decode.matmul == "pallas"
    for file, content in left.items():
        file.write_bytes(content)
    with pytest.warns(UserWarning, match="matmul.*never finished"):
        assert chosen().decode.matmul == "xla"


@pytest.mark.parametrize(("error", "passes"), [(0, True), (1e-3, False), (np.nan, False)])
def test_a_trial_finds_one_wrong_value(error, passes, monkeypatch):
    work = workloads.Work(
        lambda backend, x: x if backend == "xla" else x.at[7].add(error), (np.ones(10_000),)
    )
    monkeypatch.setitem(workloads.WORKLOADS, "matmul", lambda _: work)
    assert (trial.speedup(trial.Trial("matmul", "pallas"), jax.devices()[0]) > 0) == passes


def test_the_fastest_of_several_kernels_serves(speedups):
    speedups |= {("wkv", 256): 3, ("wkv", "triton"): 2, ("gradient", "triton"): 5, ("attention", "cudnn"): 2}
    assert chosen().prefill == Forms(wkv="pallas", gradient="triton")
    assert chosen("triton").prefill == Forms(wkv="triton", gradient="triton")
    assert chosen(shape="qwen3-1.7b").prefill == Forms(attention="cudnn")
    with pytest.raises(zoo.ZooError, match="they serve RWKV-7 and KDA"):
        chosen("triton", "rwkv6-3b")


def test_triton_names_the_versions_that_it_needs_and_those_that_there_are(monkeypatch):
    versions = {"jax": "0.12.2", "jax-triton": "0.4.1", "triton": "3.7.1"}
    monkeypatch.setattr(candidates.metadata, "version", versions.get)
    assert "need jax 0.11" in (reason := candidates.obstacle("triton", Card())) and "is jax 0.12.2" in reason
    versions["jax"] = "0.11.2"
    assert candidates.obstacle("triton", Card()) is None
