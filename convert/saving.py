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
    write_files(folder, side_files(model, shapes))


def side_files(model: Any, shapes: Any) -> dict[str, bytes]:
    """All but the weights. `config.json` is last."""
    entries, files = text.to_save(model.tokenizer, model.chat_format)
    config = native.config_file(model.config, model.fingerprint, shapes, entries)
    return files | defaults_file(model.defaults) | {"config.json": config}
