"""Training data as people give it: files of text or of JSON Lines, or the records themselves."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from zoo.convert.sources import local_path
from zoo.errors import ZooError, explained

_FILE_NAME = re.compile(r"[\w ./-]{1,200}\.(txt|jsonl?)", re.ASCII)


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
            if isinstance(entry, str) and _FILE_NAME.fullmatch(entry) and local_path(entry).is_file():
                raise ZooError(f"In a list, a string is a text, and {entry} names a file. Give it as a Path.")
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
    if path.suffix.lower() == ".json":
        found = _parsed(
            str(path), text, "A .json file holds one list of records. For one on each line, name it .jsonl"
        )
        yield from (
            Record(f"{path}, record {i}", x)
            for i, x in enumerate(found if isinstance(found, list) else [found], 1)
        )
    elif path.suffix.lower() in (".jsonl", ".ndjson"):
        lines = ((f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1))
        yield from (
            Record(place, _parsed(place, line, "Each line must hold one whole record"))
            for place, line in lines
            if line.strip()
        )
    elif re.match(r'\s*(\[\s*)*{\s*"', text):
        raise ZooError(
            f"{path} looks like JSON. Give it the suffix .jsonl or .json; "
            f'or to train on it as text, put it in a {{"text": ...}} record.'
        )
    else:
        yield Record(str(path), text.strip("\n"))


def _parsed(place: str, text: str, cure: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = str(error) if "\n" in text else re.sub(r"line 1 | \(char \d+\)", "", str(error))
        raise ZooError(f"{place} is not valid JSON ({cause}). {cure}.") from error
