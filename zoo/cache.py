"""Where downloads, compiled programs and the kernel trials' results are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$ZOO_CACHE`, or `zoo` in the user's cache folder."""
    users = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("ZOO_CACHE") or users / "zoo").expanduser()
