"""Training data as people give it: files of text or of JSON Lines, or the records themselves."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from zoo.convert.sources import local_path
from zoo.errors import ZooError, explained


class Record(NamedTuple):
    place: str
    """Such as `data.jsonl, line 3`."""
    content: Any


def records(data: Any) -> Iterator[Record]:
    """A string or a path names a file. In a list, only a `Path` does, and a string is a text."""
    if isinstance(data, str | os.PathLike):
        yield from _of_file(data)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        for number, entry in enumerate(data, 1):
            yield from (
                _of_file(entry) if isinstance(entry, os.PathLike) else [Record(f"record {number}", entry)]
            )
    else:
        raise ZooError(f"The data must be a file's name or a list of records, not {type(data).__name__}.")


def _of_file(name: Any) -> Iterator[Record]:
    path = local_path(name)
    with explained(f"Cannot read {path} as UTF-8 text", OSError, UnicodeDecodeError):
        text = path.read_text("utf-8-sig")
    if "\0" in text:
        raise ZooError(f"{path} has NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        lines = ((f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1))
        yield from (Record(place, _parsed(place, line)) for place, line in lines if line.strip())
    elif text.lstrip().startswith(('{"', '[{"')):
        raise ZooError(
            f"{path} looks like JSON Lines. Give it the suffix .jsonl; "
            f'or to train on it as text, put it in a {{"text": ...}} record.'
        )
    else:
        yield Record(str(path), text.strip("\n"))


def _parsed(place: str, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ZooError(
            f"{place} is not valid JSON ({cause}). Each line must hold one whole record."
        ) from error
