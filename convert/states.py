"""State files: those that `zoo.save_state` writes, and RWKV's state-tuning files."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo.atomic import replacing
from zoo.convert import rwkv
from zoo.convert.containers import Container, write_safetensors
from zoo.convert.containers.pth import write_pth
from zoo.convert.native import check_version
from zoo.convert.sources import Source, local_path, locate
from zoo.convert.weights import about
from zoo.errors import ZooError
from zoo.models import Config, State
from zoo.models.state import check_fingerprint
from zoo.pytree import by_path
from zoo.weights import DTYPES

FORMAT, VERSION = "zoo-state", 1


def save_state(state: State, path: Source) -> None:
    """Write `state` to one file. It replaces an earlier state there, but no other kind of file."""
    if not isinstance(state, State):
        raise ZooError(
            f"Expected a zoo.State, not {type(state).__name__}. A batch keeps states with keep_state=True."
        )
    with replacing(check_replaceable(path)) as scratch:
        write_safetensors(by_path(state), scratch, {"format": FORMAT, "format_version": str(VERSION)})


def write_tuned_state(matrices: Any, path: Path) -> None:
    """An RWKV state-tuning file, from `[layers, heads, values, keys]`."""
    with replacing(path) as scratch:
        write_pth(scratch, ((f"blocks.{i}.att.time_state", x) for i, x in enumerate(np.asarray(matrices))))


def check_replaceable(path: Source, format: str = FORMAT, what: str = "a saved state") -> Path:
    """`path`, if saving there would destroy nothing but a file of this format."""
    target = local_path(path)
    if not os.access(next(folder for folder in target.absolute().parents if folder.exists()), os.W_OK):
        raise ZooError(f"Cannot write {target}: its folder is not writable.")
    if not target.exists() or (target.is_file() and not target.stat().st_size):
        return target
    with suppress(ZooError):
        if _container(target).metadata.get("format") == format:
            return target
    raise ZooError(f"{target} exists and is not {what}. Remove it, or choose another name.")


def read_state(source: Source, config: Config, empty: State) -> State:
    """The state in `source`, checked against `empty`, which is one empty row of the same model."""
    container = _container(source)
    with about(str(source)):
        if container.metadata.get("format") == FORMAT:
            return _saved(container, empty)
        if not rwkv.is_tuned_state(container.tensors):
            raise ZooError("It is neither a saved state nor a state-tuning file.")
        memory = rwkv.tuned_memory(container.tensors, config, empty.memory)
        return empty.replace(memory=memory, origin=memory)


def _container(source: Source) -> Container:
    place, name = locate(source)
    if name is None:
        raise ZooError(f"{source} is a folder or a repository. A state is one file.")
    return place.container(name)


def _saved(container: Container, empty: State) -> State:
    check_version(container.metadata.get("format_version"), VERSION)
    arrays = {name: np.array(tensor.view()) for name, tensor in container.tensors.items()}
    stamps = arrays.get("fingerprint", np.empty(0))
    check_fingerprint(stamps, empty.fingerprint)
    like = empty.replace(origin=empty.memory if any(name.startswith("origin.") for name in arrays) else None)
    keys = arrays.get(next((name for name in by_path(empty) if name.endswith(".keys")), ""), np.empty(0))
    room = (keys.shape[3], keys.dtype) if keys.ndim == 5 and keys.dtype in DTYPES else (0, None)
    expected = by_path(jax.eval_shape(lambda: like[[0] * len(stamps)].resized(*room)))
    layouts = [{name: (x.shape, x.dtype) for name, x in side.items()} for side in (arrays, expected)]
    for name, _ in layouts[0].items() ^ layouts[1].items():
        raise ZooError(f"It is damaged: {name} is missing, unknown or misshapen.")
    state: State = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in expected])
    if state.length.min() < 0 or state.length.max() > (state.capacity or np.inf):
        raise ZooError("It is damaged: a row's length is out of range.")
    return state
