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
    """The mean loss in nats, and any statistics of it.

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
        return objective(model.config, model.params, batch, key, forms, Hooks(model.steering))

    rows, length = batch.tokens.shape
    state, segments = (
        network.init_state(as_words(0).repeat(rows, 0), length),
        None if starts_tuned(model) else batch.segment_ids,
    )
    hidden, _ = network.advance(batch.tokens, state, None, segments)
    targets, counts = batch.next_tokens()
    losses = cross_entropy(network.family.head(model.params), hidden, targets, forms.mesh)
    if segments is None:  # It cannot raise under a trace.
        losses = jnp.where(batch.starts > 0, jnp.nan, losses)
    return jnp.where(counts, losses, 0).sum() / jnp.maximum(counts.sum(), 1), {}


def weight_of(model: Model, batch: Batch) -> Array:
    """How much a batch counts beside others, in tokens. ALoDLM's loss is a mean over rows."""
    if model.network.family.objective:
        return jnp.asarray(batch.labelled).any(1).sum(dtype=jnp.float32) * batch.tokens.shape[1]
    return batch.next_tokens()[1].sum(dtype=jnp.float32)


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
