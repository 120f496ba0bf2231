"""`train`: one loop for every family and method."""

import math
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from tqdm.auto import tqdm

from zoo.convert.adapters import trained_fingerprint
from zoo.convert.sources import Source
from zoo.decoding.room import free_bytes
from zoo.errors import ZooError, extra
from zoo.model import Model
from zoo.placement.compiler import gradient_options, jit
from zoo.placement.devices import device_of
from zoo.placement.spreading import beside
from zoo.training import folder, result
from zoo.training.data import Packs
from zoo.training.holding_out import parted
from zoo.training.losses import product_bytes, starts_tuned
from zoo.training.methods import Trainable, combine, split
from zoo.training.monitor import Monitor
from zoo.training.result import Training
from zoo.training.settings import Settings
from zoo.training.steps import Progress, optimizer_for, schedule_for, step
from zoo.weights.quantising import Packing

_HOST_BYTES = 2**33  # For a device that reports no size, such as a CPU.


def train(
    model: Model,
    data: Any,
    out: Source | None = None,
    *,
    method: str = "lora",
    held_out: Any = None,
    **settings: Any,
) -> Training:
    """Fine-tune `model`, on the devices that it is on. `docs/training.md` has the settings.

    >>> tuned = zoo.train(model, "chats.jsonl", "run").model

    Args:
        data: A file of text or of JSON Lines, or a list of records or of `Path`s.
        out: A folder for the log, the checkpoints and the result. The same call resumes from it.
        method: `"lora"`, `"full"`, or RWKV's `"state"`.
        held_out: Other data, or a share of `data`. By default it is a twentieth, up to 32 rows.
    """
    s = Settings.of(method, settings)
    _check(model, s, out)
    trainable, frozen = split(model, method, rank=s.rank, alpha=s.alpha, seed=s.seed)
    packs, unseen = parted(frozen, data, held_out, s.length, packed=not starts_tuned(frozen), seed=s.seed)
    for dropped in packs.dropped:
        print(f"Dropped {dropped}", file=sys.stderr)
    steps = s.steps or math.ceil(s.epochs * len(packs) / (s.accumulate * s.batch_size))
    base = frozen.base_fingerprint or model.fingerprint
    run = nullcontext() if out is None else folder.opened(out, _identity(model, s, packs, unseen))
    del model  # If the caller keeps none, the weights that `split` copied are freed.

    with run as files:
        monitor = Monitor(frozen, unseen, s, steps, files)
        trainable = _optimise(trainable, frozen, packs, s, monitor)
        tuned = combine(trainable, frozen).replace(fingerprint=trained_fingerprint(base, trainable))
        path = files.path / result.RESULTS[method] if files else None
        training = Training(tuned, monitor.history, packs.dropped, path)
        if files:
            result.write(training, method)
    return training


def _check(model: Model, s: Settings, out: Source | None) -> None:
    """All that can fail before any work is done."""
    if not isinstance(model, Model):
        raise ZooError(f"train takes a zoo.Model and then the data, not a {type(model).__name__}.")
    if s.length > (model.config.context or s.length):
        raise ZooError(f"length is {s.length}, and this model's context holds {model.config.context}.")
    if (mesh := model.kernels.mesh) and mesh.is_multi_process:
        raise ZooError(
            "train runs in one process. For several hosts, call zoo.training.step in your own loop."
        )
    for module in ("optax",) if out is None else ("optax", "orbax.checkpoint", "matplotlib"):
        extra(module, "train")
    if out is not None:
        folder.check_vacant(out)


def _identity(model: Model, s: Settings, packs: Packs, unseen: Packs) -> dict[str, Any]:
    """All that a run's result depends on. The context can be cut at load, and changes none."""
    return {
        **{name: x for name, x in vars(s).items() if name not in ("evaluate_every", "save_every")},
        "base model": f"{model.fingerprint:016x}",
        "quantisation": Packing.of(model.params),
        "steering": int(model.steering.stamp()),
        "precision": model.dtype.name,
        "data": packs.digest(),
        "held-out data": unseen.digest(),
        **{
            f"the model's {name}": x
            for name, x in asdict(cast(Any, model.config)).items()
            if name != "context"
        },
    }


def _optimise(trainable: Trainable, frozen: Model, packs: Packs, s: Settings, monitor: Monitor) -> Trainable:
    steps, rows = monitor.steps, s.accumulate * s.batch_size
    optimizer, rate = optimizer_for(s, steps), schedule_for(s, steps)
    start = Progress.start(trainable, optimizer, s.seed)  # Its counters and key lie on no device yet.
    progress = monitor.begin(jax.tree.map(lambda x: x if x.dtype == np.float32 else beside(frozen, x), start))
    keep = product_bytes(frozen, s.batch_size * s.length) < (free_bytes(frozen.network) or _HOST_BYTES) // 8
    advance = jit(
        partial(step, optimizer=optimizer, keep_products=keep),
        donate_argnums=0,
        compiler_options=gradient_options(device_of(frozen)),
        out_shardings=(jax.tree.map(lambda x: x.sharding, progress), None),
    )
    first = int(progress.steps)
    with tqdm(range(first, steps), "Training", total=steps, initial=first, unit="step", disable=None) as bar:
        for done in bar:
            began = time.perf_counter()
            batch = packs.batch(packs.order(done * rows, rows, s.seed).reshape(s.accumulate, -1))
            progress, found = advance(progress, frozen, batch)
            entry = {
                "step": done + 1,
                "epoch": (done + 1) * rows / len(packs),
                **{name: x.item() for name, x in jax.device_get(found).items()},
                "learning_rate": float(rate(done)),
                "tokens_per_second": np.count_nonzero(batch.segment_ids) / (time.perf_counter() - began),
            }
            monitor.after(progress, entry)
            bar.set_postfix({name: x for name, x in entry.items() if name.endswith("loss")}, refresh=False)
    return progress.trainable
