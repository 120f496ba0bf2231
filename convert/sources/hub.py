"""A repository on the Hugging Face Hub, through the Hub client's cache, login and offline mode."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Self
from urllib.parse import unquote, urlsplit

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from zoo.convert.sources.http import download, open_remote
from zoo.convert.sources.place import Place
from zoo.errors import ZooError


class _Unreachable(ZooError):
    """The Hub gave no answer, so the cache may serve."""


@dataclass(frozen=True)
class Repository(Place):
    repo: str
    revision: str | None
    folder: str = ""

    @classmethod
    def at(cls, url: str) -> tuple[Self, str] | None:
        """The repository and the path in it, if `url` is one of the Hub's pages or links."""
        parts = urlsplit(url)
        found = re.fullmatch(r"/([^/]+/[^/]+)(?:/(?:resolve|blob|tree)/([^/]+)(?:/(.*?))?)?/?", parts.path)
        if not found or parts.netloc not in ("huggingface.co", "hf.co", urlsplit(constants.ENDPOINT).netloc):
            return None
        return cls(found[1], found[2] and unquote(found[2])), unquote(found[3] or "")

    def label(self, name: str = "") -> str:
        return "/".join(filter(None, (self.repo, self.folder, name)))

    def files(self) -> list[str]:
        prefix = self.folder and self.folder + "/"
        return sorted(name.removeprefix(prefix) for name in self._listing if name.startswith(prefix))

    def fetch(self, name: str) -> Path:
        if not self._is_cached(name):
            # The client starts a broken download afresh. Put the blob where it looks for one instead.
            url, headers, etag = self._link(name)
            if re.fullmatch(r"[\w-]+", etag):
                sha256 = etag if re.fullmatch(r"[0-9a-f]{64}", etag) else None  # A large file's is that.
                download(url, self._cache / "blobs" / etag, self.label(name), headers, sha256)
        with self._explained(name):
            return Path(hub.hf_hub_download(self.repo, self._path(name), revision=self.revision))

    def peek(self, name: str) -> IO[bytes]:
        if self._is_cached(name):
            return super().peek(name)
        url, headers, _ = self._link(name)
        return open_remote(url, self.label(name), headers) or super().peek(name)

    @cached_property
    def _listing(self) -> list[str]:
        try:
            with self._explained(""):
                return hub.list_repo_files(self.repo, revision=self.revision)
        except _Unreachable:
            commit = self.revision or "main"
            ref = self._cache / "refs" / commit
            snapshot = self._cache / "snapshots" / (ref.read_text().strip() if ref.is_file() else commit)
            if not snapshot.is_dir():
                raise
            return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    @property
    def _cache(self) -> Path:
        return Path(constants.HF_HUB_CACHE) / f"models--{self.repo.replace('/', '--')}"

    def _path(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name

    def _is_cached(self, name: str) -> bool:
        with self._explained(name):
            return isinstance(
                hub.try_to_load_from_cache(self.repo, self._path(name), revision=self.revision), str
            )

    def _link(self, name: str) -> tuple[str, dict[str, str], str]:
        """Where the file's bytes are, the headers to send there, and its ETag."""
        with self._explained(name):
            url = hub.hf_hub_url(self.repo, self._path(name), revision=self.revision)
            found = hub.get_hf_file_metadata(url)
        is_hub = urlsplit(found.location)[:2] == urlsplit(url)[:2]
        return found.location, build_hf_headers() if is_hub else {}, found.etag or ""

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        what = self.label(name) + (f" at revision {self.revision}" if self.revision else "")
        try:
            yield
        except errors.HFValidationError as error:
            raise ZooError(f"{what} is neither a file or folder here nor a valid Hub id.") from error
        except Exception as error:  # Connection errors are those of whichever HTTP library the client uses.
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403):
                raise ZooError(
                    f"The Hub refused {what} (HTTP {status}), and there is no such path here. Check the "
                    "name. If it is gated or private, get access on its page and run `hf auth login`."
                ) from error
            if status == 404:
                raise ZooError(
                    f"{what} was not found on the Hub (HTTP 404), nor here. Check the name."
                ) from error
            cause = (
                "offline mode (HF_HUB_OFFLINE) is on"
                if constants.HF_HUB_OFFLINE
                else (f"the Hub cannot be reached ({str(error).partition(chr(10))[0]}). Check the network")
            )
            raise _Unreachable(f"{what} is not a path here or in the cache, and {cause}.") from error
