"""The one exception that bad input raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class ZooError(Exception):
    """A fault in what the caller gave. The message names the cause and the cure."""


@contextmanager
def explained(message: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Turn exceptions of `kinds` into a `ZooError` that starts with `message`."""
    try:
        yield
    except kinds as error:
        raise ZooError(f"{message}: {error or type(error).__name__}") from error


def extra(module: str, name: str) -> Any:
    """Import a module that comes with an optional extra."""
    with explained(f"This needs `pip install 'zoo-jax[{name}]'`", ImportError):
        return import_module(module)
