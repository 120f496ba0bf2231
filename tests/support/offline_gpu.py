"""The checks that `test_gpu_offline.py` runs, one to a process."""

import re
import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax.experimental import topologies

import zoo
from pallas_kernels import wkv
from tests.support import assert_close, expected, kernels, load
from tests.support.recurrence import check, check_gradient, inputs
from zoo.decoding.decoder import Rules
from zoo.decoding.looped import steps
from zoo.decoding.looped.passes import Thresholds
from zoo.decoding.settings import Settings
from zoo.layers.kernels import Kernels
from zoo.models import Network, family_of, preset
from zoo.models.family import Heads, Recurrence
from zoo.placement.compiler import _OPTIONS
from zoo.placement.trial import Trial
from zoo.weights.quantising import Packing
from zoo.weights.supply import shapes_of

# Compute capability, multiprocessors, and shared memory per block.
CARDS = {
    "T4": (7, 5, 40, 65536),
    "A100": (8, 0, 108, 166912),
    "L4": (8, 9, 58, 101376),
    "H100": (9, 0, 132, 232448),
}
RWKV = zoo.RWKVConfig("7", 256, 2, 512, 2048, 8, 0, 32, 32, 32, 32)


def interpret():
    check("interpret", 1, heads=1)
    check("interpret", 6, heads=1)
    check("interpret", 2, low_rank=False, heads=1)
    check("interpret", 3, size=128, heads=1)
    kernels.check_products("interpret", 1, (12, 2304), (16, 256), (8, 96))
    kernels.check_products("interpret", 11, (128, 640), (64, 256))
    for rows in (1, 5):
        kernels.check_held_products("interpret", rows, *((kind, 256, 512) for kind in kernels.KINDS[1:4]))
        kernels.check_held_products("interpret", rows, (("int8",), 64, 256), (("by input",), 256, 64))
    kernels.check_held_products("interpret", 33, (("int4", 1, 16), 64, 512), (("fp8", 128, 128), 192, 192))
    kernels.check_peaks("interpret", 5, ("dense",), 192, 256)
    kernels.check_attention("interpret", 2, 256, 64)
    kernels.check_remix("interpret", 2, 1536)
    kernels.check_experts("interpret", 1)
    kernels.check_experts("interpret", 4)
    check_gradient(5, backend="interpret")


def interpret_models():
    """Whole models. Only the recurrence's kernel serves float32, which the fixture needs."""
    model, want = kernels.on("interpret", load("v7-random")), expected("v7-random")
    logits, state = model.forward(want["tokens"][None, :5])
    assert_close(logits[0], want["logits"][:5])
    assert_close(model.forward(want["tokens"][None, 5:6], state)[0][0], want["logits"][5:6])
    kernels.check_fused_layers("interpret", 2)
    kernels.check_fused_layers("interpret", 2, by_input=True)
    kernels.check_models("interpret")
    kernels.check_models("interpret", ["rwkv5", "rwkv6"], rows=2)


def interpret_triton():
    import tests.support.triton_interpreter  # noqa: F401

    for length, size in ((37, 64), (20, 128)):
        check("triton", length, heads=2, size=size)
        check_gradient(length, size=size, heads=2, backend="triton", gradient="triton")
    terms, state, *_ = inputs(17, low_rank=True)
    slopes = [
        jax.vmap(jax.grad(lambda s, x=x: (wkv(terms, s, backend=x, gradient=x)[0] ** 2).sum()))(state[None])
        for x in ("triton", "xla")
    ]
    np.testing.assert_allclose(*slopes, rtol=0, atol=1e-2)


def compile_triton(card):
    import jax_triton

    jax_triton.triton_call = partial(
        jax_triton.triton_call, compute_capability=10 * CARDS[card][0] + CARDS[card][1]
    )
    for size in (64, 128):
        work = Trial("gradient", "triton", (Recurrence(4, size, True), 64)).work()
        print(builder(card)(partial(work.run, "triton"), *work.inputs).as_text().count("triton_kernel_call"))


def abstract(config, backend):
    """A network in bfloat16 whose params are only shapes."""
    params = shapes_of(family_of(config).specs(config), np.dtype("bfloat16"))
    return kernels.on(backend, Network(params, config, Kernels()))


def empty_state(network, rows, capacity=0):
    return jax.eval_shape(lambda n: n.init_state(np.zeros((rows, 2), np.uint32), capacity), network)


def lower():
    """Under `grad` and `vmap`, plain JAX stands in for every kernel."""

    def energy(network, tokens, state):
        return network.advance(tokens, state)[0].var()

    glm = preset("glm5-mid")
    for config in (
        RWKV,
        preset("smollm2-135m"),
        replace(glm, mixers=("delta", "indexed"), routed=(True, True), drafts=False),
    ):
        network = abstract(config, "pallas")
        state, tokens = empty_state(network, 1, 64), np.zeros((3, 1, 1), np.int32)
        both = jax.vmap(jax.value_and_grad(energy), (None, 0, None))
        jax.jit(both).trace(network, tokens, state).lower(lowering_platforms=("cuda",))
        jax.eval_shape(jax.vmap(energy, (None, 0, None)), network, tokens, state)
    terms, state, *_ = inputs(20, low_rank=True)
    kernel = jax.jit(partial(wkv, backend="pallas"))
    print(kernel.trace(terms, state).lower(lowering_platforms=("cuda",)).as_text()[:20_000])


def cards(card, count=1):
    """Devices that need not be here."""
    major, minor, cores, shared = CARDS[card]
    capability = f"major: {major} minor: {minor}" + " feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    info = {
        "threads_per_block_limit": 1024, "threads_per_warp": 32, "threads_per_core_limit": 2048,
        "shared_memory_per_block": 49152, "shared_memory_per_block_optin": shared,
        "shared_memory_per_core": shared + 1024, "core_count": cores, "fpus_per_core": 64,
        "registers_per_core_limit": 65536, "registers_per_block_limit": 65536,
        "block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 65535, "block_dim_limit_z": 65535,
        "clock_rate_ghz": 1.4, "memory_bandwidth": 10**12, "l2_cache_size": 40 * 2**20,
        "device_memory_size": 80 * 10**9, "cuda_compute_capability": f"{{ {capability} }}",
    }  # fmt: skip
    target = (
        f"gpu_device_info {{ {' '.join(f'{key}: {value}' for key, value in info.items())} }} "
        f'platform_name: "CUDA" device_description_str: "{card}" '
        "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 }"
    )
    return topologies.get_topology_desc("x", "cuda", target_config=target, topology=f"1x1x{count}").devices


def builder(card):
    """A function that compiles for a card."""
    (device,) = cards(card)
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("x",)), jax.P())

    def build(function, *args, **options):
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
        with jax.default_device(device):
            program = jax.jit(function, **options).lower(*shapes).compile(_OPTIONS["gpu"])
        fused = re.findall(r"^%?dynamic-slice-fusion.*?^}", program.as_text(), re.S | re.M)
        assert not any("mosaic_gpu" in body for body in fused), "XLA would lose a kernel's results"
        return program

    return build


def total_bytes(program):
    m = program.memory_analysis()
    return m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes


def alodlm():
    """Print the bytes that the 8B shape needs, and the loops and calls in its decoding program."""
    config, build = preset("alodlm-8b"), builder("A100")
    network = abstract(config, "xla")
    state = empty_state(network, 1, 8192)
    progress = jax.eval_shape(lambda: steps.begin(network, batch=1, window=16, top=None))
    rules = Rules.of([Settings(1, 0, 0, 1, 0, 0, {}, (), (), True)], config.vocab_size)
    limits = Thresholds(*np.zeros((3, 1), np.float32))
    block = partial(steps.decode_block, left1=False, top=None)
    arguments = network, state, progress, rules, limits, np.int32([1]), np.int32(1)
    jax.jit(block).trace(*arguments).lower(lowering_platforms=("tpu",))
    programs = {
        "decode": build(block, *arguments, donate_argnums=1),
        "prefill": build(Network.advance, network, np.zeros((1, 512), np.int32), state, donate_argnums=2),
    }
    for name, program in programs.items():
        total, scratch = total_bytes(program), program.memory_analysis().temp_size_in_bytes
        callbacks = program.as_text().count("callback")
        print(f"{name}: total={total} scratch={scratch} callbacks={callbacks}")


def compile_for(card):
    """Print what a decoding loop needs beside its weights, and its kernels; then compile the others."""
    build, backend = builder(card), "overlapped" if card == "H100" else "pallas"

    def decode(network, tokens, state):
        def step(_, carry):
            hidden, state = network.advance(*carry)
            return network.head(hidden).argmax(-1), state

        return jax.lax.fori_loop(0, state.length[0], step, (tokens, state))

    network = abstract(RWKV, backend)
    for rows in (1, 16):
        state = empty_state(network, rows)
        program = build(decode, network, np.zeros((rows, 1), np.int32), state, donate_argnums=2)
        launches = program.as_text().count('custom_call_target="mosaic_gpu')
        print(f"scratch={program.memory_analysis().temp_size_in_bytes} launches={launches}")

    for config in kernels.small_models().values():
        small = abstract(config, backend)
        if small.family.recurrence(config):
            build(Network.advance, small, np.zeros((2, 1), np.int32), empty_state(small, 2, 32))

    ops = [("wkv", Recurrence(8, size, True), 41) for size in (64, 128)] + [("streams", 4, 4096, 1)]
    ops += [("attention", Heads(32, 8, 128), 1, "bfloat16")] * (
        card == "H100" or jax.__version_info__ >= (0, 12)
    )
    ops += [("step", Recurrence(8, 64, False))]
    ops += [("matmul",), ("sparse", 2048, 1024), ("peaks", False), ("experts", None, 5)]
    packings = Packing("int8"), Packing("int8", (1, 32)), Packing("int4", (1, 32)), Packing("FP8", (128, 128))
    ops += [("quantised", packing) for packing in packings] + [("experts", packings[3], 256)]
    works = [Trial(op, backend, tuple(sizes)).work() for op, *sizes in ops]
    build(
        lambda all: [w.run(backend, *x) for w, x in zip(works, all, strict=True)], [w.inputs for w in works]
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
