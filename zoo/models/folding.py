"""Moving an outputs-mode ablation into the embedding, and into each matrix that writes to the streams."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.errors import ZooError
from zoo.layers.steering import Ablation, Steering
from zoo.models.family import Config, family_of
from zoo.models.network import Network
from zoo.weights import Dense, map_named_matrices
from zoo.weights.adapted import adapted_in
from zoo.weights.offloaded import offloaded_in
from zoo.weights.quantising import packing_of
from zoo.weights.supply import Index, Supply, parameters


def folded(network: Network) -> tuple[Config, Any]:
    """The config and the params that compute the same without the ablation."""
    if adapted_in(network.params):
        raise ZooError("This model has an adapter. Call merge() before fold().")
    if offloaded_in(network.params):
        raise ZooError("Offloaded matrices cannot be folded. Use python -m zoo.convert --fold.")
    fold = _Fold(network.config, network.params, network.dtype, network.steering)
    return fold.config, map_named_matrices(fold.applied, fold.untied(network.params))


def folded_supply(
    config: Config, supply: Supply, dtype: np.dtype, steering: Steering
) -> tuple[Config, Supply]:
    fold, had = _Fold(config, supply.specs, dtype, steering), parameters(supply.specs)

    def read(path: str, index: Index) -> Any:
        found = supply.read(path if path in had else "embedding", index)
        return Dense(np.asarray(fold.applied(path, found).values)) if path in fold.paths else found  # type: ignore[arg-type]

    return fold.config, Supply(fold.untied(supply.specs), read)


class _Fold:
    """Making one raises where folding would not be exact."""

    def __init__(self, config: Any, weights: Any, dtype: np.dtype, steering: Steering) -> None:
        self._family = family_of(config)
        if steering.outputs is None:
            cause = "the streams that it edits pass through no matrix" if steering.layers else "there is none"
            raise ZooError(f"Only an outputs-mode ablation folds into the weights, and {cause}.")
        if reason := self._family.unfoldable(config):
            raise ZooError(
                f"Folding would not be exact in {config.name}: {reason}. Use save, which keeps it."
            )
        if dtype != jnp.float32:
            raise ZooError(
                f"Folding would not be exact in {dtype.name}: rounding brings some of it back. "
                "Load with dtype='float32'."
            )
        if packing := packing_of(weights):
            raise ZooError(
                f"Folding would not be exact in {packing}: rounding brings part of the direction back."
            )
        specs = parameters(self._family.specs(config))
        self.paths = {
            "embedding",
            *(path for path, x in specs.items() if jax.tree.leaves(x)[0].writes),
        }
        self.config: Config = dataclasses.replace(config, tied=False)
        self._ablation: Ablation = steering.outputs

    def untied(self, weights: Any) -> Any:
        return dataclasses.replace(weights, head=self._family.head(weights))

    def applied(self, path: str, weight: Dense) -> Dense:
        if path not in self.paths:
            return weight
        values = jnp.asarray(weight.array(), jnp.float32)
        return Dense(
            self._ablation.apply(values) if path == "embedding" else self._ablation.apply(values.mT).mT
        )
