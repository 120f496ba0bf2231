import functools
import json
import re
import socket
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import jax
import numpy as np
import pytest

import zoo
from tests.support import GREEDY, RWKV, assert_close, assert_identical, expected, kernels, transformer
from tests.support.glm import GLM, TINY
from tests.support.glm import expected as expected_of_glm
from tests.support.offline_layouts import abstract, decoding_step
from zoo.layers.kernels import Kernels
from zoo.models import family_of, preset
from zoo.placement import memory, placing
from zoo.placement.layout import Layout
from zoo.placement.strategy import Strategy
from zoo.weights.offloaded import offloaded_in
from zoo.weights.quantising import Quantisation
from zoo.weights.supply import Supply

V7, QWEN = RWKV / "v7-random.pth", transformer.DENSE / "qwen3"
SOURCES = {
    **{
        name: (RWKV / f"{name}-random.pth", expected(f"{name}-random")) for name in ("v4", "v5_2", "v6", "v7")
    },
    "qwen3": (QWEN, transformer.expected()),
    **{name: (GLM / name, expected_of_glm(name)) for name in ("glm4_moe", TINY.name)},
    "alodlm": (transformer.TINY, None),
}
ALL_AXES = {"data": 2, "expert": 2, "model": 2}
QUICK = [("v7", 8), ("qwen3", ALL_AXES)]


def slow(cases, quick):
    return [case if case in quick else pytest.param(*case, marks=pytest.mark.slow) for case in cases]


def assert_decodes_as_its_oracle(name, forms=None, **placement):
    source, want = SOURCES[name]
    model = zoo.load(source, **placement)
    if forms:
        model = model.replace(kernels=Kernels(*[replace(forms, mesh=model.kernels.mesh)] * 2))
    if want is None:
        case = transformer.CASES[0]
        prompt, ids, settings = (
            case["prompt_ids"],
            case["token_ids"],
            {key: case[key] for key in transformer.SETTINGS},
        )
    else:
        prompt, ids, settings = want["tokens"], want["greedy"][:8].tolist(), GREEDY | {"max_new_tokens": 8}
    assert [result.token_ids for result in model.generate([prompt, prompt], **settings)] == [ids, ids]
    return model


def bytes_on_a_device(tree):
    return sum(
        x.addressable_shards[0].data.nbytes
        for x in jax.tree.leaves(tree)
        if x.sharding.memory_kind == "device"
    )


@pytest.mark.parametrize(
    ("name", "mesh"), slow([(name, mesh) for name in SOURCES for mesh in (2, 4, 8, ALL_AXES)], QUICK), ids=str
)
def test_a_mesh_gives_the_oracles_tokens(name, mesh):
    assert_decodes_as_its_oracle(name, dtype="float32", mesh=mesh)


@pytest.mark.gpu_offline
@pytest.mark.parametrize(
    ("name", "mesh"), [("v7", {"data": 2, "model": 4}), ("alodlm", 2), (TINY.name, ALL_AXES)], ids=str
)
def test_so_do_ops_that_each_device_runs_on_its_own_parts(name, mesh):
    """These sizes suit no kernel, so plain JAX runs where each would."""
    forms = replace(kernels.forms("pallas"), wkv="scan", layers="xla", peaks="xla")
    model = assert_decodes_as_its_oracle(name, forms, dtype="float32", mesh=mesh)
    slopes = [
        jax.grad(lambda m: m.forward([[1, 2, 3], [4, 5, 6]])[0].var())(m).params
        for m in (model, zoo.load(SOURCES[name][0], dtype="float32"))
    ]
    for ours, theirs in zip(*map(jax.tree.leaves, slopes), strict=True):
        assert np.linalg.norm(np.asarray(ours) - np.asarray(theirs)) <= 1e-3 * np.linalg.norm(theirs) + 1e-7


@pytest.mark.parametrize(
    ("name", "kept"), slow([(name, kept) for name in SOURCES for kept in (0, 1)], [("v7", 1)])
)
def test_so_do_offloaded_layers(name, kept):
    assert offloaded_in(assert_decodes_as_its_oracle(name, strategy=f"cpu fp32 *{kept}+").params)


def test_experts_that_are_divided_offloaded_and_quantised_equal_the_resident_ones():
    config = replace(
        preset("glm5-tiny"), mixers=("latent",) * 2, routed=(True,) * 2, streams=None, drafts=False
    )
    whole = zoo.random(config, quantize="int4")
    needs = memory.Footprint(config, Quantisation("int4").specs(family_of(config).specs(config)), whole.dtype)
    mesh = jax.make_mesh((2, 2), ("expert", "model"))
    parted = zoo.random(
        config, quantize="int4", mesh=mesh, max_device_memory=needs.needs(Layout(mesh=mesh)).device - 1
    )
    assert [x.kept for x in offloaded_in(parted.params)] == [1, 1, 1]
    tokens = np.arange(10).reshape(2, 5)
    wanted, state = whole.forward(tokens, whole.init_state(2, 8))[0], whole.init_state(2, 8)
    assert_close(parted.forward(tokens, jax.device_put(state, jax.devices()[7]))[0], wanted)


def test_offloaded_layers_work_under_vmap_and_have_no_gradient():
    model, want = zoo.load(V7, strategy="cpu fp32 *0+"), expected("v7-random")
    tokens = want["tokens"][None, None, :3]
    assert_close(jax.vmap(lambda x: model.forward(x)[0])(tokens)[0, 0], want["logits"][:3])
    with pytest.raises(zoo.ZooError, match="no gradient"):
        jax.grad(lambda m: m.forward(tokens[0])[0].sum())(model)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_bytes_fall_in_proportion_and_saving_joins_them(quantize, tmp_path):
    config = replace(
        preset("qwen3-tiny"), layers=2, width=256, ffn_width=1024, heads=8, kv_heads=8, head_size=32
    )
    whole = zoo.random(config, quantize=quantize)
    for count in (2, 8):
        model = zoo.random(config, quantize=quantize, mesh=count)
        assert bytes_on_a_device(model.params) < 1.2 * bytes_on_a_device(whole.params) / count
    assert bytes_on_a_device(model.init_state(1, 64).memory.keys) == 2 * 64 * 32 * 4
    model.save(tmp_path / "a")
    assert_identical(zoo.load(tmp_path / "a").params, whole.params)
    zoo.load(tmp_path / "a", strategy="cpu:0 fp32 *1+ -> cpu:1 fp32").save(tmp_path / "b")
    assert_identical(zoo.load(tmp_path / "b").params, whole.params)


def test_an_accelerator_gets_a_stack_a_layer_at_a_time(monkeypatch):
    model, sent, written = zoo.random("rwkv7-tiny"), [], placing._written
    monkeypatch.setattr(placing, "_MOST_STAGED", 1)
    monkeypatch.setattr(
        placing, "_written", lambda whole, some, at: sent.append(len(some.values)) or written(whole, some, at)
    )
    monkeypatch.setattr(placing, "is_host", lambda device: False)
    supply = Supply.of(family_of(model.config).specs(model.config), model.params)
    assert_identical(placing.placed(supply, model.dtype, Layout()), model.params)
    assert set(sent) == {1}


@pytest.mark.slow
def test_two_processes_agree_and_each_reads_its_own_slices():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.support.distributed", str(port)]
    processes = [subprocess.Popen([*command, str(i)], stdout=subprocess.PIPE, text=True) for i in range(2)]
    try:
        first, second = (
            json.loads(process.communicate(timeout=400)[0].splitlines()[-1]) for process in processes
        )
    finally:
        for process in processes:
            process.kill()
    assert first == second and 0.5 <= first["share read"] < 0.6


def test_a_gpu_program_keeps_the_weights_on_the_host_and_fetches_one_layer_a_turn():
    config, half = preset("rwkv7-7.2b"), Fraction(1, 2)
    layout = Layout(None, jax.sharding.Mesh(jax.devices()[:1], ("model",)), half, half)
    network = abstract(config, family_of(config).specs(config), layout)
    text = decoding_step(network, 0).lower(lowering_platforms=("cuda",)).as_text()
    assert len(re.findall(r'tensor<16x\d+x\d+xbf16> \{[^}]*memory_kind = "pinned_host"', text)) == 6
    fetched = re.findall(r'annotate_device_placement.*"device".*-> tensor<(.*)xbf16>', text)
    one_layer = ["16384x4096", "4096x16384", *["4096x4096"] * 4]
    assert sorted(fetched) == sorted(2 * one_layer)  # Before the loop, and in it.


def test_a_budget_is_kept_and_filled():
    config = preset("rwkv7-7.2b")
    model = memory.Footprint(config, family_of(config).specs(config), np.dtype("bfloat16"))
    layer = 12 * 4096**2 * 2
    assert 10e9 - layer < model.needs(model.offloading(Layout(), 10e9)).device <= 10e9


@pytest.mark.parametrize(
    ("room", "options", "message"),
    [
        (
            (12e9, 12e9),
            {},
            r"has 12.00 GB: 2\.\d+ GB is missing.*'int8'.*'int4'; max_device_memory='11400MB'\.",
        ),
        ((np.inf, 6e9), {}, r"of the host's 6.00 GB: 8\.\d+ GB is missing.*these: quantize='int4'\."),
        ((np.inf, 2e9), {}, "No setting makes it fit"),
        (
            (np.inf, 99e9),
            {"max_device_memory": "1GiB"},
            r"max_device_memory allows 1.07 GB.*max_device_memory=2\d{9}",
        ),
    ],
)
def test_what_cannot_fit_is_refused_before_any_weight_is_made(room, options, message, monkeypatch):
    monkeypatch.setattr(memory.Room, "of", lambda layout: memory.Room(*room))
    monkeypatch.setattr(memory, "is_host", lambda device: not np.isfinite(room[0]))
    monkeypatch.setattr(jax, "local_devices", functools.partial(lambda found, **_: found, jax.devices()[:1]))
    with pytest.raises(zoo.ZooError, match=message):
        zoo.random("rwkv7-7.2b", dtype="bfloat16", **options)


@pytest.mark.parametrize(
    ("text", "devices", "kept"),
    [
        ("cuda fp16", [1], 24),
        ("CPU fp32i8", [0], 24),
        ("cuda fp16i8 *10 -> cpu fp32", [1], 10),
        ("cuda:0 fp16 -> cuda:1 fp16", [1, 2], 24),
        ("cuda fp16 *20+", [1], 20),
        ("cuda fp16->cpu fp16", [1], 12),
        ("cpu fp16 *4 -> cuda:1 fp16 *2", [2], 21),
    ],
)
@pytest.mark.filterwarnings("ignore:A model has one precision")
def test_strategies(text, devices, kept, monkeypatch):
    named = {"cpu": 0, "cuda": 1, "cuda:0": 1, "cuda:1": 2}
    monkeypatch.setattr("zoo.placement.strategy.parse_device", lambda name: jax.devices()[named[name]])
    monkeypatch.setattr("zoo.placement.strategy.is_host", lambda device: device.id == 0)
    strategy = Strategy.of(text)
    layout = strategy.layout(24)
    assert [x.id for x in (layout.mesh.devices if layout.mesh else [layout.device])] == devices
    assert (layout.layers * 24, strategy.lead.quantize) == (kept, "int8" if "i8" in text else None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "cuda"}, "malformed"),
        ({"strategy": "cpu fp32 *x"}, "malformed"),
        ({"strategy": "cpu:99 fp32"}, "no device 'cpu:99'"),
        ({"strategy": "cpu fp32", "quantize": "int8"}, "leave quantize unset"),
        ({"mesh": 99}, "99 devices"),
        ({"mesh": "2"}, "mesh must be"),
        ({"mesh": {"x": 2, "y": 2}}, "axes are named"),
        ({"mesh": 2, "kernels": "numba"}, "on a mesh"),
        ({"max_device_memory": "lots"}, "such as '4GiB'"),
        ({"max_device_memory": 0}, "such as '4GiB'"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(V7, **options)
