"""Writing so that a reader sees the old thing or the whole new one."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from zoo.errors import explained


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path at which to make a file or a new folder, which becomes `target` if nothing raises."""
    target = target.resolve()
    with _scratch(target.parent, target) as scratch:
        yield scratch
        scratch.replace(target)


@contextmanager
def filling(target: Path, last: str) -> Iterator[Path]:
    """A folder whose files become those of `target`, a new or empty folder, if nothing raises.

    A folder that exists is kept, since it may be private, mounted or current. Its files then arrive
    one by one, ending with `last`, without which they do not load.
    """
    if not target.exists():
        with replacing(target) as scratch:
            scratch.mkdir()
            yield scratch
        return
    with _scratch(target, target) as scratch:
        scratch.mkdir()
        yield scratch
        for file in sorted(scratch.iterdir(), key=lambda file: file.name == last):
            file.replace(target / file.name)


@contextmanager
def swapping(target: Path) -> Iterator[Path]:
    """A new folder, which takes the place of the folder `target` if nothing raises."""
    target = target.resolve()
    with _scratch(target.parent, target) as scratch:
        scratch.mkdir()
        yield scratch
        shutil.copymode(target, scratch)
        old = target.rename(scratch.with_name(f"{target.name}.{secrets.token_hex(4)}.old"))
        scratch.rename(target)
        shutil.rmtree(old)


@contextmanager
def _scratch(folder: Path, target: Path) -> Iterator[Path]:
    scratch = folder / f".{target.name}.{secrets.token_hex(4)}.partial"
    with explained(f"Cannot write {target}", OSError, SafetensorError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.unlink(missing_ok=True)
