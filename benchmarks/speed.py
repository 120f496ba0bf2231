"""Decode and prefill through `model.generate`, in one run beside llama.cpp and the `rwkv` package.

`docs/performance.md` has the set-up. zoo and llama.cpp take turns, and each ratio is the median of
the rounds' ratios. The `rwkv` package gets its best pass under its best settings.
"""

import argparse
import json
import os
import subprocess
from itertools import product
from pathlib import Path
from statistics import median

import jax
import numpy as np

import zoo

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers need the GPU too.

PROMPT, NEW_TOKENS = 512, 64
NO_TRIMMING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
LLAMA_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
Rates = dict[str, float]


def output(*command: object, **environment: str) -> str:
    return subprocess.check_output(
        list(map(str, command)), text=True, stderr=subprocess.DEVNULL, env=os.environ | environment
    )


def time_zoo(model: zoo.Model) -> Rates:
    """Means of two runs, as llama-bench gives. Decoding counts the whole call, and the default sampler."""
    ids, state = np.random.default_rng(0).integers(1, 65000, PROMPT), model.prefill([1])
    prefill = [model.generate(ids, max_new_tokens=0).wall_seconds for _ in range(2)]
    decode = [
        model.generate(state=state, max_new_tokens=NEW_TOKENS, stop_tokens=()).wall_seconds for _ in range(2)
    ]
    return {"decode": 2 * NEW_TOKENS / sum(decode), "prefill": 2 * PROMPT / sum(prefill)}


def time_llama(program: Path, gguf: Path) -> Rates:
    flags = "-t", len(os.sched_getaffinity(0)), "-p", PROMPT, "-n", NEW_TOKENS, "-r", 2, "-o", "json"
    prefill, decode = json.loads(output(program, "-m", gguf, *flags))
    return {"decode": decode["avg_ts"], "prefill": prefill["avg_ts"]}


def time_package(python: Path, checkpoint: Path) -> Rates:
    script = Path(__file__).with_name("rwkv_package.py")
    settings = {
        "cpu": product(("cpu fp32", "cpu bf16"), ({}, NO_TRIMMING)),
        "cuda": [("cuda fp16", {"RWKV_CUDA_ON": "1"})],
    }
    runs = [
        json.loads(output(python, script, "speed", checkpoint, strategy, **environment).splitlines()[-1])
        for strategy, environment in settings[DEVICE]
    ]
    return {work: max(run[work] for run in runs) for work in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, nargs="+", help=".pth files from make_weights.py")
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--peer-python", type=Path, help="a Python with torch and rwkv")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument(
        "--quantize", choices=LLAMA_TYPES, help="llama.cpp's file is made by its llama-quantize"
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print(f"jax {jax.__version__}, kernels={args.kernels}, tokens per second\n")
    print(
        "| Model | Work | zoo | llama.cpp | Ratio (range) | `rwkv` | Ratio | Compile |\n" + "|---" * 8 + "|"
    )
    for checkpoint in args.checkpoints:
        model, gguf = (
            zoo.load(checkpoint, kernels=args.kernels, quantize=args.quantize),
            checkpoint.with_suffix(".gguf"),
        )
        compiling = {
            "prefill": model.generate([1] * PROMPT, max_new_tokens=0).compile_seconds,
            "decode": model.generate([1], max_new_tokens=4).compile_seconds,
        }
        with_llama = args.llama_bench and gguf.exists()
        if with_llama and args.quantize:
            wide, gguf = gguf, gguf.with_suffix(f".{LLAMA_TYPES[args.quantize]}.gguf")
            output(args.llama_bench.with_name("llama-quantize"), wide, gguf, LLAMA_TYPES[args.quantize])
        rounds = [
            (time_zoo(model), with_llama and time_llama(args.llama_bench, gguf)) for _ in range(args.rounds)
        ]
        package = args.peer_python and time_package(args.peer_python, checkpoint)
        for work in ("decode", "prefill"):
            ours, cells = median(z[work] for z, _ in rounds), ["", "", "", ""]
            if with_llama:
                ratios = [z[work] / llama[work] for z, llama in rounds]
                cells[0] = f"{median(llama[work] for _, llama in rounds):.0f}"
                cells[1] = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            if package:
                cells[2:] = f"{package[work]:.0f}", f"{ours / package[work]:.1f}x"
            row = [checkpoint.stem, work, f"{ours:.0f}", *cells, f"{compiling[work]:.1f} s"]
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
