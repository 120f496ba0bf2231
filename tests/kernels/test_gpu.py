"""`pytest -m gpu`: on a real GPU, with no network, on random weights in released shapes."""

import jax
import numpy as np
import pytest

import zoo
from pallas_kernels import wkv
from tests.support import (
    GREEDY,
    NAMES,
    RWKV,
    assert_close,
    divergence,
    expected,
    kernels,
    load,
    oracle,
    tensors,
)
from tests.support.edit import edits
from tests.support.glm import FP8, TINY, glm
from tests.support.glm import expected as expected_of_glm
from tests.support.recurrence import check, check_gradient, exact, inputs
from tests.support.transformer import CASES, EXACT, SETTINGS, tiny
from zoo.placement.candidates import form_of, obstacle

pytestmark = pytest.mark.gpu
TOKENS = np.random.default_rng(0).integers(50_000, size=(2, 100))


@pytest.fixture(params=["xla", "pallas", "overlapped"])
def backend(request):
    if request.param != "xla" and (reason := obstacle("pallas", jax.devices()[0])):
        pytest.skip(reason)
    if request.param == "overlapped" != form_of("pallas", jax.devices()[0]):
        pytest.skip("needs Hopper or later")
    return request.param


@pytest.mark.parametrize("length", [1, 37, 300])
def test_the_recurrence_matches_float64(backend, length):
    check(backend, length, low_rank=False)
    for heads, size in ((3, 64), (3, 128), (40, 64), (40, 128))[: 2 if length == 300 else 4]:
        check(backend, length, heads=heads, size=size)


@pytest.mark.parametrize("size", [64, 128])
def test_triton_matches_float64_as_tf32_allows(size):
    if reason := obstacle("triton", jax.devices()[0]):
        pytest.skip(reason)
    terms, state, mask, resets = inputs(70, True, size=size)
    options = {"mask": mask, "resets": resets}
    for x, wanted in zip(
        wkv(terms, state, backend="triton", **options), exact(terms, state, **options), strict=True
    ):
        assert np.linalg.norm(x - wanted) < 3e-3 * np.linalg.norm(wanted)
    check_gradient(70, 3e-2, size=size, gradient="triton")


def test_cudnn_matches_float64():
    kernels.check_attention("cudnn", 38, 320, 64)


@pytest.mark.parametrize("backend", ["pallas", "overlapped"], indirect=True)
@pytest.mark.parametrize(("rows", "quantize"), [(1, None), (3, None), (1, "int4"), (3, "int8")])
def test_small_models_match_float32(backend, rows, quantize):
    kernels.check_models(backend, rows=rows, quantize=quantize)


@pytest.mark.parametrize("rows", [1, 2, 19, 64, 128])
@pytest.mark.parametrize("backend", ["pallas", "overlapped"], indirect=True)
def test_the_products_match_float64(backend, rows):
    kernels.check_products(backend, rows, (192, 576), (1024, 2560), (96, 768), (64, 16384))
    kernels.check_products(backend, rows, (1024, 2560))


@pytest.mark.parametrize("rows", [1, 5, 32, 60])
@pytest.mark.parametrize("kind", kernels.KINDS, ids=str)
@pytest.mark.parametrize("backend", ["pallas", "overlapped"], indirect=True)
def test_every_kind_of_matrix_matches_float64(backend, kind, rows):
    kernels.check_held_products(backend, rows, (kind, 256, 2048), (kind, 768, 6144), (("dense",), 64, 512))


@pytest.mark.parametrize(("rows", "kind"), [(1, ("dense",)), (16, ("int8",)), (100, ("dense",))])
def test_the_peaks_match_float64(backend, rows, kind):
    kernels.check_peaks(backend, rows, kind, 6400, 512)


@pytest.mark.parametrize("case", [(1, 64, 64), (1, 4096, 128), (37, 320, 64), (300, 1024, 128)])
def test_attention_matches_float64(backend, case):
    kernels.check_attention(backend, *case)


def test_the_streams_match_float64(backend):
    kernels.check_remix(backend, 1, 4096)
    kernels.check_remix(backend, 77, 512)


@pytest.mark.parametrize("tokens", [1, 2, 7, 600])
def test_the_experts_match_float64(backend, tokens):
    kernels.check_experts(backend, tokens, count=9, width=512)


@pytest.mark.parametrize("mode", [None, 0, 1], ids=["plain", "outputs", "layers"])
def test_the_fused_layers_match_float64(backend, mode):
    edit = None if mode is None else edits(zoo.RWKVConfig("4", 16, 2, 768, 768))[mode]
    kernels.check_fused_layers(backend, 40, edit, width=768)


@pytest.mark.parametrize("name", NAMES)
def test_float32_matches_the_rwkv_package(name):
    model, want = load(name), expected(name)
    assert_close(model.forward(want["tokens"][None])[0][0], want["logits"])
    assert model.generate(want["tokens"], max_new_tokens=48, **GREEDY).token_ids == want["greedy"].tolist()


@pytest.mark.parametrize("name", ["v7-random", TINY.name])
def test_offloaded_layers_match_the_oracles(name, monkeypatch):
    monkeypatch.setattr("zoo.placement.placing._MOST_STAGED", 1)
    source, want = (TINY, expected_of_glm()) if name == TINY.name else (RWKV / f"{name}.pth", expected(name))
    for strategy in ("cuda fp32 *0+", f"cuda fp32 *{5 if name == TINY.name else 2}+"):
        result = zoo.load(source, strategy=strategy).generate(want["tokens"], max_new_tokens=24, **GREEDY)
        assert result.token_ids == want["greedy"][:24].tolist()


def test_alodlm_gives_the_originals_tokens():
    for case in CASES:
        result = tiny().generate(case["prompt_ids"], **{key: case[key] for key in SETTINGS})
        assert [getattr(result, key) for key in EXACT] == [case[key] for key in EXACT]


@pytest.mark.parametrize("name", [TINY.name, FP8.name])
def test_glm_matches_transformers(name):
    model, want = glm(name), expected_of_glm(name)
    assert_close(model.forward(want["tokens"][None])[0][0], want["logits"])
    result = model.generate(want["tokens"], max_new_tokens=24, draft_tokens=2 * (name == TINY.name), **GREEDY)
    assert result.token_ids == want["greedy"].tolist()


@pytest.mark.parametrize("mode", [0, 1], ids=["outputs", "layers"])
def test_ablation_matches_float64(mode):
    model, tokens = load("v7-random"), TOKENS[:1, :20] % 256
    edit = edits(model.config)[mode]
    assert_close(edit.on(model).forward(tokens)[0][0], oracle.logits(tensors("v7-random"), tokens[0], edit))


@pytest.mark.parametrize("backend", ["xla", "pallas"], indirect=True)
def test_a_released_shape_matches_the_cpu(backend):
    cpu, gpu = (
        zoo.random("rwkv7-0.1b", device="cpu", kernels="xla"),
        zoo.random("rwkv7-0.1b", kernels=backend),
    )
    assert_close(gpu.forward(TOKENS)[0], cpu.forward(TOKENS)[0])
    for ours, theirs in zip(
        *(m.generate(TOKENS, max_new_tokens=20, **GREEDY) for m in (gpu, cpu)), strict=True
    ):
        assert ours.token_ids == theirs.token_ids
    ours, theirs = (jax.grad(lambda m: m.forward(TOKENS)[0].var())(m).params for m in (gpu, cpu))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.linalg.norm(np.asarray(a) - np.asarray(b)) <= 1e-3 * np.linalg.norm(b)


@pytest.mark.parametrize("shape", ["rwkv4-169m", "rwkv5-0.4b", "rwkv7-0.4b", "qwen3-0.6b"])
def test_sixteen_bits_stay_close(shape):
    wide, narrow = (zoo.random(shape, dtype=dtype).forward(TOKENS)[0] for dtype in ("float32", "auto"))
    assert divergence(narrow, wide) < 1e-2


@pytest.mark.parametrize("shape", ["rwkv7-0.1b", "smollm2-135m", "glm5-mid"])
@pytest.mark.parametrize(("rows", "quantize"), [(1, None), (2, None), (1, "int8"), (1, "int4")])
def test_decoding_in_sixteen_bits_agrees_with_one_long_pass(shape, rows, quantize):
    model, prompts = zoo.random(shape, dtype="auto", quantize=quantize), TOKENS[:rows, :9] // 3
    results = model.generate(prompts, max_new_tokens=150, top_p=0.8, seed=0, stop_tokens=())
    plain = model.replace(kernels=type(model.kernels)())
    logits, _ = plain.forward(np.hstack([prompts, [result.token_ids for result in results]]))
    assert divergence(np.stack([result.logits for result in results]), logits[:, -1]) < 1e-3
