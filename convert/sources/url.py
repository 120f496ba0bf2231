"""One file at an http(s) address. It is downloaded once and then read from the cache."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from huggingface_hub import constants

from zoo.cache import cache_folder
from zoo.convert.containers import Container
from zoo.convert.sources.http import download, open_remote
from zoo.convert.sources.place import Place
from zoo.errors import ZooError


@dataclass(frozen=True)
class Url(Place):
    url: str

    def label(self, name: str = "") -> str:
        return self.url.partition("?")[0]  # A query may hold a secret.

    def files(self) -> list[str]:
        return []

    def fetch(self, name: str) -> Path:
        if not self._cached.exists():
            if constants.HF_HUB_OFFLINE:
                raise ZooError(
                    f"{self.label()} is not in the cache, and offline mode (HF_HUB_OFFLINE) is on."
                )
            download(self.url, self._cached, self.label(), {})
        return self._cached

    def container(self, name: str, *, values: bool = True) -> Container:
        try:
            return super().container(name, values=values)
        except ZooError:
            self._cached.unlink(missing_ok=True)  # So that the next try fetches what the server has by then.
            raise

    def peek(self, name: str) -> IO[bytes]:
        local = self._cached.exists() or constants.HF_HUB_OFFLINE
        return (None if local else open_remote(self.url, self.label(), {})) or super().peek(name)

    @property
    def _cached(self) -> Path:
        return cache_folder() / "downloads" / hashlib.sha256(self.url.encode()).hexdigest()
