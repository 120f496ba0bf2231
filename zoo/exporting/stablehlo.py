"""A model's `forward` as `jax.export` programs, which run without zoo. See `docs/converting.md`."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo.decoding.forward import logits
from zoo.errors import extra
from zoo.model import Model
from zoo.models import Network
from zoo.models.state import as_words
from zoo.pytree import by_path

LENGTHS = {"decode": 1, "prefill": 64}
_CAPACITY = 4096


def write_programs(folder: Path, model: Model) -> None:
    """The params need only be shapes: the weights are arguments, by the names that they are saved under."""
    extra("flatbuffers", "stablehlo")
    capacity = min(model.config.context or 0, _CAPACITY)

    def arrays(network: Network) -> dict[str, Any]:
        return by_path(network.params) | by_path({"steering": network.steering})

    def rebuilt(weights: dict[str, Any]) -> Network:
        leaves = [weights[name].reshape(x.shape) for name, x in arrays(model.network).items()]
        network: Network = jax.tree.unflatten(jax.tree.structure(model.network), leaves)
        return network

    def start(weights: dict[str, Any]) -> Any:
        return rebuilt(weights).init_state(as_words(model.fingerprint), capacity)

    weights = {
        name: jax.ShapeDtypeStruct(x.shape or (1,), x.dtype) for name, x in arrays(model.network).items()
    }
    empty = jax.eval_shape(start, weights)

    def forward(weights: dict[str, Any], state: dict[str, Any], tokens: Any, mask: Any) -> Any:
        before = jax.tree.unflatten(jax.tree.structure(empty), [state[name] for name in by_path(empty)])
        found, after = logits(rebuilt(weights), tokens, before, mask)
        return found, by_path(after)

    def write(name: str, function: Any, *arguments: Any) -> None:
        exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(weights, *arguments)
        (folder / f"{name}.stablehlo").write_bytes(exported.serialize())

    write("start", lambda weights: by_path(start(weights)))
    for name, length in LENGTHS.items():
        write(name, forward, by_path(empty), np.zeros((1, length), np.int32), np.ones((1, length), bool))


def run_programs(folder: Path, weights: dict[str, Any], tokens: np.ndarray) -> np.ndarray:
    """The logits after each of at most 65 `tokens`, of which the last goes through `decode`."""
    programs: Any = (
        jax.export.deserialize(bytearray((folder / f"{name}.stablehlo").read_bytes())).call
        for name in ("start", "prefill", "decode")
    )
    start, prefill, decode = programs
    mask = np.arange(LENGTHS["prefill"])[None] < len(tokens) - 1
    first, state = prefill(weights, start(weights), np.resize(tokens, mask.shape), mask)
    last, _ = decode(weights, state, tokens[None, -1:], mask[:, :1])
    return np.concatenate([np.asarray(first)[mask], last[0]])
