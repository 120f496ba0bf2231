"""What each method trains: parting a model into trainable arrays and the rest, and joining them again."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.convert.adapters import Adapter, adaptable
from zoo.errors import ZooError
from zoo.model import Model
from zoo.models import family_of
from zoo.models.family import require_weights
from zoo.models.rwkv import RWKVConfig
from zoo.placement.spreading import beside
from zoo.pytree import by_path, dotted
from zoo.weights import map_matrices
from zoo.weights.adapted import adapted_in
from zoo.weights.offloaded import offloaded_in
from zoo.weights.quantising import packing_of

METHODS, _RANK = ("lora", "full", "state"), 16
Trainable = dict[str, jax.Array]


def split(
    model: Model, method: str = "lora", *, rank: int | None = None, alpha: float | None = None, seed: int = 0
) -> tuple[Trainable, Model]:
    """New float32 arrays to train, by their paths; and a frozen model that has only their dtypes.

    LoRA goes on from the model's adapter if it has one. Otherwise it starts one of `rank`, whose product
    is scaled by `alpha / rank`. By default they are 16, and twice the rank.
    """
    check_method(method)
    require_weights(model.config)
    if offloaded_in(model.params):
        raise ZooError("Offloaded layers cannot be trained through. To save memory, use LoRA with quantize.")
    family = family_of(model.config)
    if method == "lora":
        if not adapted_in(model.params):
            model = model.adapt(
                _new_adapter(model, rank or _RANK, alpha / (rank or _RANK) if alpha else 2.0, seed)
            )
        elif rank or alpha:
            raise ZooError(
                "This model's adapter keeps its rank and alpha. Leave those unset, or merge() it first."
            )
        paths = set(Adapter.of(model.config, model.params, 0).arrays)
    elif method == "state":
        model, paths = _with_tuned_state(model), {"tuned_state"}
    else:
        if packing := packing_of(model.params):
            raise ZooError(
                f"Weights in {packing} cannot be trained. Use method='lora', or an unquantised model."
            )
        model = model.merge()
        model = model.replace(params=map_matrices(lambda x: x.plain(), model.params))
        paths = {path for path in by_path(model.params) if not path.startswith(family.untrained)}
    trainable = {
        path: jnp.array(x, jnp.float32) for path, x in by_path(model.params).items() if path in paths
    }
    frozen = jax.tree.map_with_path(
        lambda keys, x: beside(model, np.zeros((), x.dtype)) if dotted(keys) in paths else x, model.params
    )
    return trainable, model.replace(params=frozen)


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ZooError(f"method must be one of {METHODS}, not {method!r}.")


def combine(trainable: Trainable, frozen: Model) -> Model:
    """The model that `split` parted, with these values in its own dtypes."""

    def joined(keys: Any, x: jax.Array) -> jax.Array:
        return trainable[dotted(keys)].astype(x.dtype) if dotted(keys) in trainable else x

    return frozen.replace(params=jax.tree.map_with_path(joined, frozen.params))


def decays(path: str) -> bool:
    """Weight decay is for matrices."""
    return path.endswith((".values", ".down", ".up"))


def _new_adapter(model: Model, rank: int, scale: float, seed: int) -> Adapter:
    """It changes nothing, since each `up` is zero."""
    rng, arrays = np.random.default_rng(seed), {}
    for path, matrix in adaptable(model.config).items():
        layers, outputs, inputs = matrix.shape
        arrays[f"{path}.down"] = rng.uniform(-1, 1, (layers, rank, inputs)).astype(np.float32) / math.sqrt(
            inputs
        )
        arrays[f"{path}.up"] = np.zeros((layers, outputs, rank), np.float32)
    return Adapter(arrays, scale, model.fingerprint)


def _with_tuned_state(model: Model) -> Model:
    config = model.config
    if not isinstance(config, RWKVConfig) or config.version == "4":
        raise ZooError(
            f"State tuning is for RWKV-5 and later, and this model is {config.name}. Use method='lora'."
        )
    if config.tuned_state:
        return model
    zeros: Any = beside(model, np.zeros((config.layers, *config.state_shape), np.float32))
    return model.replace(
        config=replace(config, tuned_state=True), params=replace(model.params, tuned_state=zeros)
    )
