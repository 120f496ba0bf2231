"""Training on a CPU beside `transformers` and peft: tokens a second, and peak memory.

Each run has its own process, and the sides take turns. The peer gets its fastest setting in each round.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np

WORKS = {"rwkv4-169m": "full", "HuggingFaceTB/SmolLM2-135M-Instruct": "lora"}
NO_TRIMMING = {"MALLOC_TRIM_THRESHOLD_": str(2**36), "MALLOC_MMAP_THRESHOLD_": str(2**36)}
STEPS = 4


def ours(source: str, dtype: str, length: int) -> dict[str, float]:
    import zoo

    make = zoo.load if "/" in source else zoo.random
    rows = np.random.default_rng(0).integers(49_000, size=(STEPS, length))
    training = zoo.train(make(source, dtype=dtype), rows, method=WORKS[source], length=length, held_out=0)
    log = training.history[1:]
    rate = max(entry["tokens_per_second"] for entry in log[1:])
    return {"rate": rate, "compile": length / log[0]["tokens_per_second"] - length / rate}


def theirs(source: str, dtype: str, length: int) -> dict[str, float]:
    import time

    import peft
    import torch
    import transformers

    if WORKS[source] == "lora":
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=getattr(torch, dtype))
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    else:
        model = transformers.RwkvForCausalLM(transformers.RwkvConfig(hidden_size=768, num_hidden_layers=12))
    trained, times = [x for x in model.train().parameters() if x.requires_grad], []
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
    for ids in torch.randint(model.config.vocab_size, (STEPS, 1, length)):
        start = time.perf_counter()
        with torch.autocast("cpu", enabled=dtype == "bfloat16" and WORKS[source] == "full"):
            model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return {"rate": length / min(times[1:])}


def run(
    python: str, side: str, source: str, dtype: str, length: int, environment: dict[str, str]
) -> dict[str, float]:
    command = [python, __file__, "--one", side, source, dtype, str(length)]
    return json.loads(
        subprocess.check_output(command, env=os.environ | environment, stderr=subprocess.DEVNULL)
    )


def compare(source: str, args: argparse.Namespace) -> None:
    rounds = []
    for _ in range(args.rounds):
        mine = [run(sys.executable, "ours", source, dtype, args.length, {}) for dtype in args.dtypes]
        peers = [
            run(args.peer_python, "theirs", source, dtype, args.length, x)
            for dtype, x in product(args.dtypes, ({}, NO_TRIMMING))
        ]
        rounds.append([max(side, key=lambda found: found["rate"]) for side in (mine, peers)])
    a, b = ({key: median(x[key] for x in side) for key in side[0]} for side in zip(*rounds, strict=True))
    ratios = [x["rate"] / y["rate"] for x, y in rounds]
    print(
        f"| {Path(source).name}, {WORKS[source]} | {a['rate']:.0f} | {b['rate']:.0f} "
        f"| {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) "
        f"| {a['peak']:.2f} GB | {b['peak']:.2f} GB | {a['compile']:.0f} s |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python with torch, transformers and peft")
    parser.add_argument("--dtypes", nargs="+", default=["float32"], help="add bfloat16 if the CPU has it")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if one := arguments.one:
        found = {"ours": ours, "theirs": theirs}[one[0]](one[1], one[2], int(one[3]))
        print(json.dumps(found | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}))
    else:
        print("| Work | zoo | Peer | Ratio (range) | zoo's memory | Peer's | Compile |\n" + "|---" * 7 + "|")
        for work in WORKS:
            compare(work, arguments)
