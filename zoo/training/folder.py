"""A run's folder: its settings, its log and its checkpoints. `docs/formats.md` describes it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import jax
from filelock import FileLock, Timeout

from zoo.atomic import replacing
from zoo.convert.native import as_json, check_version
from zoo.convert.output import names_in
from zoo.convert.sources import Source, local_path
from zoo.errors import ZooError, explained, extra
from zoo.pytree import by_path
from zoo.training.result import RESULTS
from zoo.training.steps import Progress

FORMAT, VERSION = "zoo-training", 1
_RUN, _LOG, _LOCK = "run.json", "metrics.jsonl", ".lock"
Entry = dict[str, Any]


class Folder:
    def __init__(self, path: Path, ocp: Any, checkpoints: Any) -> None:
        self.path, self._ocp, self._checkpoints = path, ocp, checkpoints

    def resumed(self, start: Progress) -> tuple[Progress, list[Entry]]:
        """The last whole checkpoint, or else `start`; and the log, which is cut back to there."""
        steps, history = self._checkpoints.latest_step(), []
        if steps is not None:
            like = by_path(
                jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), start)
            )
            jax.tree.map(lambda x: x.delete(), start)  # There may be no room for both.
            with explained(
                f"{self.path / 'checkpoints' / str(steps)} is damaged. Remove it to use the one before",
                Exception,
            ):
                found = self._checkpoints.restore(steps, args=self._ocp.args.StandardRestore(like))
            start = jax.tree.unflatten(jax.tree.structure(start), [found[name] for name in like])
            with explained(
                f"{self.path / _LOG} is damaged. Remove it to go on without it",
                ValueError,
                LookupError,
                TypeError,
            ):
                (self.path / _LOG).touch()
                lines = (
                    (self.path / _LOG).read_text("utf-8-sig").split("\n")[:-1]
                )  # The last may be cut short.
                history = [entry for entry in map(json.loads, filter(None, lines)) if entry["step"] <= steps]
        with replacing(self.path / _LOG) as scratch:
            scratch.write_text("".join(json.dumps(entry) + "\n" for entry in history))
        return start, history

    def log(self, entry: Entry) -> None:
        with explained(f"Cannot write {self.path / _LOG}", OSError), (self.path / _LOG).open("a") as file:
            print(json.dumps(entry), file=file)

    def save(self, progress: Progress) -> None:
        """It copies the arrays to the host, and writes them while training goes on."""
        with explained(f"Cannot write a checkpoint in {self.path}", OSError, ValueError):
            self._checkpoints.save(int(progress.steps), args=self._ocp.args.StandardSave(by_path(progress)))


def check_vacant(out: Source) -> Path:
    """`out`, if it is new, empty, or a run's folder."""
    path = local_path(out).absolute()
    with explained(f"Cannot write {path}", OSError):
        if path.is_file() or (set(names_in(path)) - {_LOCK} and not (path / _RUN).is_file()):
            raise ZooError(
                f"{path} exists, and is not the folder of a training run. Choose a new or empty one."
            )
    return path


@contextmanager
def opened(out: Source, identity: Mapping[str, Any]) -> Iterator[Folder]:
    """The folder of the run that `identity` describes. Leaving waits for any checkpoint to be whole."""
    ocp, path = extra("orbax.checkpoint", "train"), check_vacant(out)
    with ExitStack() as stack:
        with explained(f"Cannot write {path}", OSError):
            path.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(path / _LOCK, timeout=0))
            except Timeout:
                raise ZooError(f"Another process is training in {path}.") from None
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        if (path / _RUN).exists():
            saved = any(name.isdigit() for name in names_in(path / "checkpoints"))
            _check_same(path, identity, began=saved or bool(set(RESULTS.values()) & set(names_in(path))))
        with replacing(path / _RUN) as scratch:
            scratch.write_bytes(as_json({"format": FORMAT, "format_version": VERSION, **identity}))
        yield Folder(
            path,
            ocp,
            stack.enter_context(closing(ocp.CheckpointManager(path / "checkpoints", options=options))),
        )


def _check_same(path: Path, identity: Mapping[str, Any], *, began: bool) -> None:
    """A run that never saved has nothing to lose, so it may start again in another way."""
    with explained(
        f"{path / _RUN} is damaged, or is not a training run's", OSError, ValueError, LookupError, TypeError
    ):
        before = json.loads((path / _RUN).read_bytes())
        if before["format"] != FORMAT:
            raise ValueError(f"its format is {before['format']!r}")
        check_version(before["format_version"], VERSION)
    identity = json.loads(json.dumps(identity))
    changes = [
        f"{name} was {before.get(name)}, and is {now}"
        for name, now in identity.items()
        if before.get(name, now) != now
    ]
    if began and changes:
        raise ZooError(
            f"{path} holds a run with other settings: {'; '.join(changes)}. "
            "Give the same ones to resume it, or choose another folder."
        )
