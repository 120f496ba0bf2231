"""SmolLM2 through `lm-eval`, beside its `hf` backend, on local tasks that are cut from a text.

python benchmarks/evaluation.py TEXT --peer-python PYTHON
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "context"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "context",
        "generation_kwargs": {"until": [". "], "max_gen_toks": 32},
    },
}


def write_tasks(text: str, folder: Path) -> None:
    words, rng = text.split(), random.Random(0)

    def span(at: int, count: int) -> str:
        return " ".join(words[at : at + count])

    for name, (count, shortest, longest) in zip(
        TASKS, ((64, 15, 80), (6, 200, 900), (32, 15, 80)), strict=True
    ):
        records = []
        for _ in range(count):
            size, starts = rng.randint(shortest, longest), rng.sample(range(len(words) - 1000), 4)
            choices = [span(at + size, rng.randint(1, 12)) for at in starts]
            records.append({"context": span(starts[0], size), "choices": choices, "answer": 0})
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        source = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / f"{name}.jsonl")}},
        }
        task = {"task": name, "test_split": "test", "doc_to_text": "context"} | source | TASKS[name]
        (folder / f"{name}.yaml").write_text(json.dumps(task))


def evaluate(backend: str, folder: str, dtype: str, batch_size: str) -> None:
    """Print each task's answers, and its seconds in a first run and in a second."""
    import lm_eval
    from lm_eval.api.registry import get_model
    from lm_eval.tasks import TaskManager

    if backend == "zoo":
        import zoo.evaluation.harness  # noqa: F401

    model = get_model(backend)(pretrained=SMOL, dtype=dtype, device="cpu", batch_size=int(batch_size))
    manager, found = TaskManager(include_path=folder, include_defaults=False), {}
    for name in TASKS:
        times = []
        for _ in range(2):
            start = time.perf_counter()
            samples = lm_eval.simple_evaluate(model, tasks=[name], task_manager=manager, bootstrap_iters=0)[
                "samples"
            ][name]
            times.append(time.perf_counter() - start)
        found[name] = {"seconds": times, "answers": [sample["filtered_resps"] for sample in samples]}
    print(json.dumps(found))


def agreement(name: str, ours: list[object], theirs: list[object]) -> str:
    if name == "generation":
        return f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(ours)} texts"
    a, b = np.array(ours, float), np.array(theirs, float)
    same = (
        f"{(a[..., 0].argmax(1) == b[..., 0].argmax(1)).sum()} of {len(a)} choices, "
        if name == "choice"
        else ""
    )
    return f"{same}within {np.abs(a - b).max():.1g} nats"


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_tasks(args.text.read_text("utf-8-sig"), Path(folder))
        ours, *peers = (
            json.loads(
                subprocess.check_output(
                    [python, __file__, "--one", backend, folder, args.dtype, size], stderr=subprocess.DEVNULL
                ).splitlines()[-1]
            )
            for python, backend, size in (
                (sys.executable, "zoo", "1"),
                *((args.peer_python, "hf", size) for size in args.batch_sizes),
            )
        )
    print("| Task | zoo | `hf` | Ratio | Compile | The same |\n" + "|---" * 6 + "|")
    for name, found in ours.items():
        (first, seconds), best = found["seconds"], min(min(peer[name]["seconds"]) for peer in peers)
        same = agreement(name, found["answers"], peers[0][name]["answers"])
        times = f"{seconds:.1f} s | {best:.1f} s | {best / seconds:.2f}x | {first - seconds:.0f} s"
        print(f"| {name} | {times} | {same} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        evaluate(*sys.argv[2:])
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("text", type=Path)
        parser.add_argument(
            "--peer-python", required=True, help="a Python with torch, transformers and lm-eval"
        )
        parser.add_argument("--dtype", default="float32")
        parser.add_argument(
            "--batch-sizes", nargs="+", default=["1", "4", "16"], help="the peer gets its best"
        )
        main(parser.parse_args())
