"""`train`: one loop for every family and method."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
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
from zoo.pytree import by_path
from zoo.training import folder, result
from zoo.training.data import Packs
from zoo.training.holding_out import parted
from zoo.training.losses import loss, product_bytes, starts_tuned, weight_of
from zoo.training.methods import Trainable, combine, split
from zoo.training.result import Training
from zoo.training.settings import Settings
from zoo.training.steps import Progress, optimizer_for, schedule_for, step
from zoo.weights.quantising import Packing

_SAVE_SECONDS = 300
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
    identity = dataclasses.asdict(s) | {
        "base model": f"{model.fingerprint:016x}",
        "quantisation": Packing.of(model.params),
        "steering": int(model.steering.stamp()),
        "precision": model.dtype.name,
        "data": packs.digest(),
        "held-out data": unseen.digest(),
    }
    config: Any = model.config  # Its context can be cut at load, and changes no result.
    identity |= {
        f"the model's {name}": x for name, x in dataclasses.asdict(config).items() if name != "context"
    }
    base = frozen.base_fingerprint or model.fingerprint
    del identity["evaluate_every"], identity["save_every"], model  # If the caller keeps none, its weights go.

    with nullcontext() if out is None else folder.opened(out, identity) as files:
        trainable, history = _optimise(trainable, frozen, packs, unseen, s, steps, files)
        tuned = combine(trainable, frozen)
        tuned = tuned.replace(fingerprint=trained_fingerprint(base, trainable))
        training = Training(
            tuned, history, packs.dropped, files.path / result.RESULTS[method] if files else None
        )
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


def _optimise(
    trainable: Trainable,
    frozen: Model,
    packs: Packs,
    unseen: Packs,
    s: Settings,
    steps: int,
    files: folder.Folder | None,
) -> tuple[Trainable, list[folder.Entry]]:
    optimizer, rate, rows = optimizer_for(s, steps), schedule_for(s, steps), s.accumulate * s.batch_size
    progress = jax.tree.map(
        lambda x: x if x.ndim and x.dtype == np.float32 else beside(frozen, x),
        Progress.start(trainable, optimizer, s.seed),
    )
    progress, history = files.resumed(progress) if files else (progress, [])
    keep = product_bytes(frozen, s.batch_size * s.length) < (free_bytes(frozen.network) or _HOST_BYTES) // 8
    advance = jit(
        partial(step, optimizer=optimizer, keep_products=keep),
        donate_argnums=0,
        compiler_options=gradient_options(device_of(frozen)),
        out_shardings=(jax.tree.map(lambda x: x.sharding, progress), None),
    )
    evaluate, done, saved = _evaluator(frozen, unseen, s), int(progress.steps), time.monotonic()

    def diverged(count: int) -> ZooError:
        kept = " The last checkpoint is kept, so start again in a new folder." * bool(files)
        return ZooError(
            f"The loss, its gradient or the weights are not finite at step {count}. "
            f"Lower learning_rate, or use a wider dtype.{kept}"
        )

    def note(entry: folder.Entry, measured: bool) -> None:
        entry |= {"held_out_loss": evaluate(progress.trainable)} if measured and unseen else {}
        if not all(map(math.isfinite, entry.values())):
            raise diverged(entry["step"])
        history.append(entry)
        if files:
            files.log(entry)

    if not history:
        note({"step": done}, True)
    with tqdm(
        range(done + 1, steps + 1), "Training", total=steps, initial=done, unit="step", disable=None
    ) as bar:
        for count in bar:
            start, batch = (
                time.perf_counter(),
                packs.batch(packs.order((count - 1) * rows, rows, s.seed).reshape(s.accumulate, -1)),
            )
            progress, found = advance(progress, frozen, batch)
            entry = {"step": count, "epoch": count * rows / len(packs)} | {
                name: x.item() for name, x in jax.device_get(found).items()
            }
            entry |= {
                "learning_rate": float(rate(count - 1)),
                "tokens_per_second": np.count_nonzero(batch.segment_ids) / (time.perf_counter() - start),
            }
            note(entry, count == steps or count % (s.evaluate_every or max(steps // 10, 10)) == 0)
            bar.set_postfix(
                {name: entry[name] for name in ("loss", "held_out_loss") if name in entry}, refresh=False
            )
            is_due = count % s.save_every == 0 if s.save_every else time.monotonic() - saved > _SAVE_SECONDS
            if (count == steps or (files and is_due)) and not _is_finite(progress.trainable, frozen):
                raise diverged(count)
            if files and (is_due or count == steps):
                files.save(progress)
                saved = time.monotonic()
    return progress.trainable, history


def _evaluator(frozen: Model, unseen: Packs, s: Settings) -> Callable[[Trainable], float]:
    """ALoDLM meets the same noise each time."""
    numbers = np.pad(np.arange(len(unseen)), (0, -len(unseen) % s.batch_size), constant_values=-1).reshape(
        -1, s.batch_size
    )

    def evaluate(trainable: Trainable) -> float:
        found = jax.device_get(
            [_held_out(trainable, frozen, unseen.batch(rows), rows[0]) for rows in numbers]
        )
        values, weights = zip(*found, strict=True)
        return float(np.average(values, weights=weights))

    return evaluate


@jit
def _is_finite(trainable: Trainable, frozen: Model) -> jax.Array:
    """In the model's own dtypes."""
    arrays = by_path(combine(trainable, frozen).params)
    return jnp.array([jnp.isfinite(arrays[path]).all() for path in trainable]).all()


@jit
def _held_out(trainable: Trainable, frozen: Model, batch: Any, seed: Any) -> tuple[jax.Array, jax.Array]:
    value, statistics = loss(combine(trainable, frozen), batch, jax.random.key(seed))
    value -= statistics.get("actor", 0) / 2  # A policy gradient's value means nothing.
    return value, weight_of(frozen, batch)
