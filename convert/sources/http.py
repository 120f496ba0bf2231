"""Fetching over HTTP: whole files that resume after a break, and parts of files."""

import hashlib
import io
import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from tqdm.auto import tqdm

from zoo.convert.containers import refuse_stand_in
from zoo.errors import ZooError, explained

_TIMEOUT_SECONDS = 60
_BLOCK_BYTES, _PEEK_BYTES = 2**20, 2**16


def download(
    url: str, target: Path, label: str, headers: Mapping[str, str], sha256: str | None = None
) -> None:
    """Make `target` unless it exists. Until it is whole, the bytes gather in a `.partial` file."""
    partial, note = (target.with_name(target.name + suffix) for suffix in (".partial", ".partial.json"))
    with explained(f"Cannot store {label} in {target.parent}", OSError):
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(target.name + ".lock")):
            if target.exists():
                return
            while not _append(url, partial, note, label, headers):
                partial.unlink()
            if sha256 and _digest(partial) != sha256:
                partial.unlink()
                raise ZooError(
                    f"The download of {label} has the wrong checksum, and was discarded. Try again."
                )
            partial.replace(target)
            note.unlink()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _append(url: str, partial: Path, note: Path, label: str, headers: Mapping[str, str]) -> bool:
    """Complete `partial`. False means that it is part of a file which the server has since changed."""
    # Ask for the last byte again, so that the range is valid even when nothing is missing.
    start = max(partial.stat().st_size - 1, 0) if partial.exists() and note.exists() else 0
    with _get(url, label, headers, f"{start}-" if start else None) as response:
        if response is None:
            return False
        size = _whole_size(response)
        version = json.dumps([size, response.headers["ETag"], response.headers["Last-Modified"]])
        if not start or response.status != 206:
            start = 0
            partial.write_bytes(b"")
            note.write_text(version)
        elif note.read_text() != version:
            return False
        progress = tqdm(desc=label[-40:], total=size, initial=start, unit="B", unit_scale=True, disable=None)
        with progress, partial.open("r+b") as file:
            file.seek(start)
            while block := response.read1(_BLOCK_BYTES):
                if file.tell() == 0:
                    refuse_stand_in(block[:256], label)
                progress.update(file.write(block))
            if size is not None and file.tell() != size:
                raise ZooError(
                    f"The download of {label} broke off at {file.tell()} of {size} bytes. A new try resumes."
                )
    return True


def open_remote(url: str, label: str, headers: Mapping[str, str]) -> IO[bytes] | None:
    """A seekable view of `url`, or `None` if its server sends only whole files."""
    with _get(url, label, headers, "0-0") as response:
        size = _whole_size(response) if response and response.status == 206 else None
    return None if size is None else io.BufferedReader(_Remote(url, label, headers, size), _PEEK_BYTES)


class _Remote(io.RawIOBase):
    def __init__(self, url: str, label: str, headers: Mapping[str, str], size: int) -> None:
        self._request, self._size, self._at = (url, label, headers), size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._size - self._at)) <= 0:
            return 0
        with _get(*self._request, f"{self._at}-{self._at + count - 1}") as response:
            data = response.read(count) if response else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


@contextmanager
def _get(url: str, label: str, headers: Mapping[str, str], span: str | None) -> Iterator[HTTPResponse | None]:
    """The response, or `None` if the file does not reach to `span`."""
    try:
        request = urllib.request.Request(urllib.parse.quote(url, safe="%/:?&=#+@~,;[]!$'()*"))
        if span:
            request.add_header("Range", f"bytes={span}")
        for name, value in headers.items():
            request.add_unredirected_header(name, value)  # A token must not follow a redirect.
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            yield response
    except urllib.error.HTTPError as error:
        error.close()
        if error.code != 416 or not span:
            raise ZooError(
                f"Cannot download {label}: HTTP {error.code} {error.reason}. Check the address."
            ) from error
        yield None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        raise ZooError(f"Cannot download {label} ({cause}). Check the network; a new try resumes.") from error


def _whole_size(response: HTTPResponse) -> int | None:
    size = (response.headers["Content-Range"] or response.headers["Content-Length"] or "").rpartition("/")[2]
    return int(size) if size.isdigit() else None
