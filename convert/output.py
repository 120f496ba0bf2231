"""The place that a model is written to. Nothing is lost there, and a model appears only when it is whole."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from zoo.atomic import filling, swapping
from zoo.convert.containers import orbax
from zoo.convert.sources import Source, local_path
from zoo.errors import ZooError, explained

_LEFTOVER = re.compile(r"\..*\.partial")
_MODEL_FILE = re.compile(
    r"(generation_|tokenizer_|alodlm_)?config\.json|tokenizer\.json|rwkv_vocab.*\.txt|exit_gate\.pt"
    r"|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|\w+\.stablehlo"
)


def vacant(target: Source, *, overwrite: bool = False, is_file: bool = False) -> Path:
    """`target`, if writing there would destroy nothing; or with `overwrite`, only another model."""
    path = local_path(target)
    with explained(f"Cannot write {path}", OSError):
        if not path.exists():
            return path
        names = names_in(path)
    if path.is_dir() == is_file:
        raise ZooError(
            f"{path} already exists, and is not a {'file' if is_file else 'folder'}. Choose another name."
        )
    if (is_file or names) and not overwrite:
        raise ZooError(f"{path} already exists. Remove it, choose another name, or convert with --overwrite.")
    for name in (
        name
        for name in names
        if not (_MODEL_FILE.fullmatch(name) or (name == orbax.FOLDER and orbax.is_checkpoint(path / name)))
    ):
        raise ZooError(
            f"{path} holds {name}, which is no part of a converted model, so it is not overwritten."
        )
    return path


def spare(target: Path, sources: Iterable[Source]) -> None:
    """Raise if writing `target` would replace what is being read, or part of it."""
    written = target.resolve()
    for source in (local_path(source).resolve() for source in set(sources)):
        if target.exists() and (
            source.is_relative_to(written) or (written.is_file() and written.parent == source)
        ):
            raise ZooError(f"{target} holds the source, or part of it, which is never overwritten.")


@contextmanager
def writing(path: Path, *, is_file: bool = False) -> Iterator[Path]:
    """Where to make the file, or the folder's files, that will be at `path`, which `vacant` has passed."""
    if not is_file:
        with swapping(path) if names_in(path) else filling(path, "config.json") as scratch:
            yield scratch
        return
    with explained(f"Cannot write {path}", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    with filling(path.parent, path.name) as scratch:  # A file may have a companion, which knows its name.
        yield scratch / path.name


def names_in(path: Path) -> list[str]:
    """Of a folder's entries, without what a killed run left."""
    return [x.name for x in path.iterdir() if not _LEFTOVER.fullmatch(x.name)] if path.is_dir() else []


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).write_bytes(data)
