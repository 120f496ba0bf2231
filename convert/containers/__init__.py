"""Files of tensors, recognised by their content and not by their name."""

from typing import IO, NamedTuple

from zoo.convert.containers.pickled import read_legacy, read_zip
from zoo.convert.containers.safetensors import read_safetensors, write_safetensors
from zoo.convert.containers.tensor import Tensor
from zoo.errors import ZooError

__all__ = ["Container", "Tensor", "read_container", "refuse_stand_in", "write_safetensors"]


class Container(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def read_container(file: IO[bytes], label: str) -> Container:
    """List a file's tensors without reading their values."""
    start = file.read(256)
    file.seek(0)
    refuse_stand_in(start, label)
    try:
        if start.startswith(b"PK\x03\x04"):
            container = Container(read_zip(file, label), {})
        elif start[8:9] == b"{":
            container = Container(*read_safetensors(file))
        elif start.startswith(b"\x80"):
            container = Container(read_legacy(file, label), {})
        else:
            found = (
                "a GGUF file by another name"
                if start.startswith(b"GGUF")
                else "not a checkpoint"
                if start
                else "empty"
            )
            raise ZooError(f"{label} is {found}. Give a torch (.pth, .pt, .bin), safetensors or .gguf file.")
        for tensor in container.tensors.values():
            if not tensor.fits():
                raise ValueError(f"{tensor.name} reaches outside its storage")
    except ZooError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = str(error) or type(error).__name__
        raise ZooError(f"{label} is truncated or damaged ({cause}). Download or save it again.") from error
    return container


def refuse_stand_in(start: bytes, label: str) -> None:
    """Recognise, by its first bytes, what people get in place of the file they wanted."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        raise ZooError(f"{label} is a Git LFS pointer, not the file. Run `git lfs pull`, or load by Hub id.")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        raise ZooError(f"{label} is an HTML page, not the file. Use the direct download link, or a Hub id.")
