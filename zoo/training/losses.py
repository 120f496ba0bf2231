"""The loss of a batch, for any family."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from zoo.convert.adapters import adaptable
from zoo.errors import ZooError
from zoo.layers.cross_entropy import cross_entropy
from zoo.layers.kernels import Forms
from zoo.layers.packs import Batch
from zoo.layers.steering import Hooks
from zoo.model import Model
from zoo.models.alodlm import ALoDLMConfig
from zoo.models.state import as_words


def loss(
    model: Model, batch: Batch, key: PRNGKeyArray | None = None, *, keep_products: bool = False
) -> tuple[Array, dict[str, Array]]:
    """The mean loss in nats, and statistics. Their `weight` is how much this batch counts beside others.

    ALoDLM's objective draws from `key`. The gradient keeps each layer's input and redoes the layer;
    with `keep_products` it also keeps the layer's matrix products, which is faster and takes more memory.
    """
    chosen, batch = model.kernels.prefill, jax.tree.map(jnp.asarray, batch)
    forms = Forms(
        gradient=chosen.gradient, mesh=chosen.mesh, training="products" if keep_products else "inputs"
    )
    network = replace(model.network, kernels=replace(model.kernels, decode=forms, prefill=forms))
    if objective := network.family.objective:
        if key is None:
            raise ZooError(f"{model.config.name}'s loss is random, so it needs a key.")
        value, statistics = objective(model.config, model.params, batch, key, forms, Hooks(model.steering))
        return value, statistics | {
            "weight": batch.labelled.any(1).sum(dtype=jnp.float32) * batch.tokens.shape[1]
        }

    rows, length = batch.tokens.shape
    state, segments = (
        network.init_state(as_words(0).repeat(rows, 0), length),
        None if starts_tuned(model) else batch.segment_ids,
    )
    hidden, _ = network.advance(batch.tokens, state, None, segments)
    targets, counts = batch.next_tokens()
    weights = counts.astype(jnp.float32)
    total, _ = cross_entropy(
        network.family.head(model.params), hidden, targets, weights / jnp.maximum(weights.sum(), 1)
    )
    if segments is None:
        total = jnp.where(
            (counts & (batch.starts > 0)).any(), jnp.nan, total
        )  # It cannot raise under a trace.
    return total, {"weight": weights.sum()}


def starts_tuned(model: Model) -> bool:
    """If so, each example needs a row of its own, since a reset would give it zeros."""
    return bool(getattr(model.config, "tuned_state", False))


def product_bytes(model: Model, tokens: int) -> int:
    """About what `keep_products` costs."""
    config: Any = model.config
    outputs = sum(math.prod(x.shape[:-1]) for x in adaptable(config).values())
    if experts := getattr(config, "experts", None):
        outputs += 2 * config.layers * experts.active * (2 * experts.width + config.width)
    rows = 2 * config.max_depth * tokens if isinstance(config, ALoDLMConfig) else tokens
    return int(4 * rows * outputs)
