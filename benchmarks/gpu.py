"""What `python -m zoo bench` leaves out on a GPU: large shapes and batches, and training beside fla.

XLA_PYTHON_CLIENT_PREALLOCATE=false python benchmarks/gpu.py [WORK ...] [--peer-python PYTHON]
"""

import argparse
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import zoo
from pallas_kernels import Terms, wkv
from zoo.bench import device_limits, least_seconds
from zoo.models import preset
from zoo.models.family import Recurrence
from zoo.placement.candidates import obstacle
from zoo.placement.trial import best_seconds
from zoo.placement.workloads import trial_inputs

BATCH, LENGTH, HEADS = 8, 4096, 64


def step_seconds(
    model: zoo.Model, rows: int, new: int, prompt: int = 8, **settings: int
) -> tuple[float, float]:
    """Of one step or pass through `generate`; and the time spent compiling."""
    ids = np.random.default_rng(0).integers(50_000, size=(rows, prompt))
    runs = [model.generate(ids, max_new_tokens=new, stop_tokens=(), seed=0, **settings)[0] for _ in range(3)]
    seconds = min(run.wall_seconds - run.prefill_seconds for run in runs[1:])
    return seconds / getattr(runs[0], "recurrent_passes", new), runs[0].compile_seconds


def rwkv(_: argparse.Namespace) -> None:
    for quantize in (None, "int8", "int4"):
        model = zoo.random("rwkv7-1.5b", dtype="bfloat16", quantize=quantize)
        for rows in (1,) if quantize else (1, 64, 256):
            seconds, compiling = step_seconds(model, rows, 256)
            name = f"RWKV-7 1.5B {quantize or 'bfloat16'}, {rows} rows"
            print(f"{name}: {rows / seconds:.0f} tokens/s, compile {compiling:.0f} s")


def share_of_limit(name: str, model: zoo.Model, rows: int, **settings: int) -> None:
    seconds, compiling = step_seconds(model, 1, 64, prompt=256, **settings)
    share = least_seconds(model, rows, device_limits(model)) / seconds
    print(f"{name}: {seconds * 1e3:.2f} ms, {share:.0%} of the limit, compile {compiling:.0f} s")


def alodlm(_: argparse.Namespace) -> None:
    """A window of 16 has room for 16 committed rows more, so a pass has 32."""
    share_of_limit("ALoDLM 8B, one pass", zoo.random("alodlm-8b", dtype="bfloat16"), 32, window_size=16)


def glm(_: argparse.Namespace) -> None:
    """In 8 bits, as released: 16 would not fit 80 GB."""
    c = preset("glm5.3-flash")
    c = replace(c, mixers=c.mixers[:8], routed=c.routed[:8], drafts=False)
    share_of_limit("glm5_next, 8 layers, one token", zoo.random(c, dtype="bfloat16", quantize="int8"), 1)


def recurrence(args: argparse.Namespace) -> None:
    def both(form: str, terms: Terms, state: jax.Array, d_y: jax.Array) -> object:
        outputs, backward = jax.vjp(partial(wkv, backend=form, gradient=form), terms, state)
        return outputs, backward((d_y, jnp.zeros_like(state)))

    one = jax.device_put(trial_inputs(Recurrence(HEADS, 64, True), 1, LENGTH))
    terms, state = jax.tree.map(lambda x: x.repeat(BATCH, 0), one)
    form = "xla" if obstacle("triton", jax.devices()[0]) else "triton"
    ours = best_seconds(zoo.jit(partial(both, form)), terms, state, terms.v)
    peer = [args.peer_python, Path(__file__).with_name("fla_peer.py"), *map(str, (BATCH, LENGTH, HEADS))]
    theirs = float(subprocess.check_output(peer).split()[-1])
    times = f"{form} {ours * 1e3:.1f} ms, fla {theirs * 1e3:.1f} ms"
    print(f"WKV7 forward and backward: {times}, {theirs / ours:.2f}x")


if __name__ == "__main__":
    works = {work.__name__: work for work in (rwkv, recurrence, alodlm, glm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=", ".join(works))
    parser.add_argument("--peer-python", default=sys.executable, help="with torch and flash-linear-attention")
    arguments = parser.parse_args()
    for name in arguments.works or works:
        works[name](arguments)
