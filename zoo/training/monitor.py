"""What happens between steps: measuring, checking, logging and saving."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.errors import ZooError
from zoo.layers.packs import Batch
from zoo.model import Model
from zoo.placement.compiler import jit
from zoo.pytree import by_path
from zoo.training.data import Packs
from zoo.training.folder import Entry, Folder
from zoo.training.losses import loss, weight_of
from zoo.training.methods import Trainable, combine
from zoo.training.settings import Settings
from zoo.training.steps import Progress

_SAVE_SECONDS = 300


@dataclass
class Monitor:
    frozen: Model
    unseen: Packs
    settings: Settings
    steps: int
    files: Folder | None
    history: list[Entry] = field(default_factory=list, init=False)
    _saved: float = field(default_factory=time.monotonic, init=False)

    def begin(self, start: Progress) -> Progress:
        """Where the run goes on from."""
        if self.files:
            start, self.history = self.files.resumed(start)
        if not self.history:
            self._note(start, {"step": int(start.steps)}, measured=True)
        return start

    def after(self, progress: Progress, entry: Entry) -> None:
        count, s = entry["step"], self.settings
        is_last = count == self.steps
        self._note(
            progress, entry, measured=is_last or count % (s.evaluate_every or max(self.steps // 10, 10)) == 0
        )
        is_due = count % s.save_every == 0 if s.save_every else time.monotonic() - self._saved > _SAVE_SECONDS
        if is_last or (is_due and self.files):
            self._require(_is_finite(progress.trainable, self.frozen), count)
            if self.files:
                self.files.save(progress)
            self._saved = time.monotonic()

    def _note(self, progress: Progress, entry: Entry, *, measured: bool) -> None:
        if measured and self.unseen:
            entry["held_out_loss"] = self._held_out_loss(progress.trainable)
        self._require(all(map(math.isfinite, entry.values())), entry["step"])
        self.history.append(entry)
        if self.files:
            self.files.log(entry)

    def _held_out_loss(self, trainable: Trainable) -> float:
        """ALoDLM meets the same noise each time."""
        count, size = len(self.unseen), self.settings.batch_size
        numbers = np.pad(np.arange(count), (0, -count % size), constant_values=-1).reshape(-1, size)
        found = [_weighted_loss(trainable, self.frozen, self.unseen.batch(rows), rows[0]) for rows in numbers]
        values, weights = zip(*jax.device_get(found), strict=True)
        return float(np.average(values, weights=weights))

    def _require(self, is_finite: Any, count: int) -> None:
        if not is_finite:
            kept = " The last checkpoint is kept, so start again in a new folder." * bool(self.files)
            raise ZooError(
                f"The loss, its gradient or the weights are not finite at step {count}. "
                f"Lower learning_rate, or use a wider dtype.{kept}"
            )


@jit
def _is_finite(trainable: Trainable, frozen: Model) -> jax.Array:
    """In the model's own dtypes."""
    arrays = by_path(combine(trainable, frozen).params)
    return jnp.array([jnp.isfinite(arrays[path]).all() for path in trainable]).all()


@jit
def _weighted_loss(
    trainable: Trainable, frozen: Model, batch: Batch, seed: Any
) -> tuple[jax.Array, jax.Array]:
    value, statistics = loss(combine(trainable, frozen), batch, jax.random.key(seed))
    value -= statistics.get("actor", 0) / 2  # A policy gradient's value means nothing.
    return value, weight_of(frozen, batch)
