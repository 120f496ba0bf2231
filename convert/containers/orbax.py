"""An Orbax checkpoint of named arrays."""

from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from zoo.convert.containers.tensor import Tensor
from zoo.errors import explained, extra

FOLDER = "params"


def is_checkpoint(path: Path) -> bool:
    return (path / "_CHECKPOINT_METADATA").is_file()


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    ocp = extra("orbax.checkpoint", "orbax")
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(save_concurrent_gb=1)).save(path.resolve(), dict(arrays))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """An array is restored when it is first needed, and kept until another three have been."""
    ocp, path = extra("orbax.checkpoint", "orbax"), path.resolve()
    checkpointer, damaged = ocp.PyTreeCheckpointer(), partial(explained, f"{path} is damaged", Exception)

    @lru_cache(3)
    def restored(name: str) -> Any:
        how = {name: ocp.RestoreArgs(restore_type=np.ndarray)}
        with damaged():
            return checkpointer.restore(
                path, ocp.args.PyTreeRestore({name: 0}, restore_args=how, partial_restore=True)
            )[name]

    with damaged():
        found = checkpointer.metadata(path).item_metadata.tree
        return {
            name: Tensor.computed(name, np.dtype(x.dtype), tuple(x.shape), partial(restored, name))
            for name, x in found.items()
        }
