"""All the files of a saved model."""

from pathlib import Path
from typing import Any

from zoo.convert import native, text
from zoo.convert.defaults import defaults_file
from zoo.convert.output import write_files
from zoo.weights.supply import Supply


def write_folder(folder: Path, model: Any, supply: Supply, shapes: Any) -> None:
    """`model`, with the weights of `supply` in the dtypes of `shapes`."""
    native.write_weights(folder, supply, shapes, model.steering)
    entries, files = text.to_save(model.tokenizer, model.chat_format)
    config = native.config_file(model.config, model.fingerprint, shapes, entries)
    write_files(folder, files | defaults_file(model.defaults) | {"config.json": config})
