"""From what a user names to the place that holds it."""

import os
import re
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from zoo.convert.sources.place import Folder, Place
from zoo.errors import ZooError, explained

__all__ = ["WEIGHT_SUFFIXES", "Place", "Source", "local_path", "locate"]

Source = str | os.PathLike[str]
WEIGHT_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".ckpt")
_FILE_SUFFIXES = (
    *WEIGHT_SUFFIXES,
    ".json",
    ".txt",
    ".gguf",
    ".onnx",
    ".rwkv",
    ".pqth",
    ".state",
    ".yaml",
    ".yml",
)


def locate(source: Source, revision: str | None = None) -> tuple[Place, str | None]:
    """The place that `source` names, and the file in it if it names one. A local path comes first.

    The Hub client is imported only when it is needed, since that takes a quarter of a second.
    """
    if isinstance(source, str) and re.match(r"https?://", source):
        from zoo.convert.sources.hub import Repository
        from zoo.convert.sources.url import Url

        with explained(f"{source} is not a valid address", ValueError):
            found = Repository.at(source)
        if found:
            return _on_hub(found[0].repo, found[1], revision or found[0].revision)
        _refuse_revision(source, revision)
        return Url(source), PurePosixPath(urlsplit(source).path).name or "download"

    path = local_path(source)
    with explained(f"Cannot read {path}", OSError):
        if path.exists():
            _refuse_revision(source, revision)
            return (
                (Folder(path.absolute()), None)
                if path.is_dir()
                else (Folder(path.absolute().parent), path.name)
            )
    parts = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.*))?", source) if isinstance(source, str) else None
    if not parts or parts[1].endswith(_FILE_SUFFIXES) or Path(parts[1]).is_dir():
        raise ZooError(
            f"{source} does not exist: no such file or folder. A Hub id looks like owner/repo[/file]."
        )
    return _on_hub(parts[1], parts[2] or "", revision)


def local_path(path: Source) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ZooError(f"Expected a path or a name, not {path!r}.")
    with explained(f"Cannot expand {path}", RuntimeError):
        return Path(path).expanduser()


def _on_hub(repo: str, inside: str, revision: str | None) -> tuple[Place, str | None]:
    from zoo.convert.sources.hub import Repository

    folder, _, name = inside.rpartition("/")
    if not name.endswith(_FILE_SUFFIXES):
        whole = Repository(repo, revision, inside.strip("/"))
        if not name or whole.files():
            return whole, None
    return Repository(repo, revision, folder), name


def _refuse_revision(source: Source, revision: str | None) -> None:
    if revision is not None:
        raise ZooError(f"A revision applies only to the Hub, and {source} is not on it.")
