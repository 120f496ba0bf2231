"""One step of the optimiser."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, UInt32

from zoo.errors import extra
from zoo.layers.packs import Batch
from zoo.model import Model
from zoo.models.state import as_words
from zoo.training.losses import loss, weight_of
from zoo.training.methods import Trainable, combine, decays
from zoo.training.settings import Settings


class Progress(NamedTuple):
    """All that changes as training goes. The count of steps gives the place in the data."""

    trainable: Trainable
    moments: Any
    """The optimiser's state."""
    key: UInt32[Array, " 2"]
    steps: Int[Array, ""]

    @classmethod
    def start(cls, trainable: Trainable, optimizer: Any, seed: int = 0) -> Self:
        return cls(trainable, optimizer.init(trainable), jnp.asarray(as_words(seed)[0]), jnp.int32(0))


def step(
    progress: Progress, frozen: Model, batch: Batch, optimizer: Any, *, keep_products: bool = False
) -> tuple[Progress, dict[str, Array]]:
    """Apply an optax `optimizer` once; give the new progress, and the loss with its statistics.

    A batch `[parts, b, t]` accumulates the gradient of its parts, as if they were one batch.
    """
    optax, parts = extra("optax", "train"), jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:]), batch)
    key = jax.random.fold_in(jax.random.wrap_key_data(progress.key, impl="threefry2x32"), progress.steps)

    total = jnp.maximum(weight_of(frozen, jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), parts)), 1)
    scale = total if frozen.dtype == jnp.float16 else 1  # The gradient of a mean would vanish in float16.

    def summed(trainable: Trainable, part: Batch, key: Array) -> tuple[Array, dict[str, Array]]:
        value, statistics = loss(combine(trainable, frozen), part, key, keep_products=keep_products)
        share = weight_of(frozen, part) / total
        return scale * share * value, {name: share * x for name, x in ({"loss": value} | statistics).items()}

    def one(given: tuple[Batch, Array]) -> Any:
        return jax.grad(summed, has_aux=True)(progress.trainable, *given)

    given = parts, jax.random.split(key, len(parts.tokens))
    first = jax.tree.map(lambda x: x[0], given)
    if len(parts.tokens) == 1:
        slopes, statistics = one(first)
    else:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, first))
        (slopes, statistics), _ = lax.scan(
            lambda sums, x: (jax.tree.map(jnp.add, sums, one(x)), None), zeros, given
        )
    slopes = jax.tree.map(lambda x: x / scale, slopes)
    updates, moments = optimizer.update(slopes, progress.moments, progress.trainable)
    after = Progress(
        optax.apply_updates(progress.trainable, updates), moments, progress.key, progress.steps + 1
    )
    return after, statistics | {"gradient_norm": optax.tree.norm(slopes)}


def schedule_for(settings: Settings, steps: int) -> Any:
    """A linear warm-up, and then a cosine down to zero. Neither the first step nor the last is wasted."""
    optax, warm = extra("optax", "train"), min(int(steps * settings.warmup), steps - 1)
    return optax.warmup_cosine_decay_schedule(
        settings.learning_rate / (warm + 1), settings.learning_rate, warm, steps
    )


def optimizer_for(settings: Settings, steps: int) -> Any:
    optax = extra("optax", "train")
    adamw = optax.adamw(
        schedule_for(settings, steps),
        weight_decay=settings.weight_decay,
        mask=lambda tree: {path: decays(path) for path in tree},
    )

    def clipped(slopes: Trainable, _: Any) -> Any:
        """XLA fuses a product into the update. For optax's division, it would copy the gradient."""
        return optax.tree.scale(jnp.minimum(settings.clip / optax.tree.norm(slopes), 1), slopes)

    return optax.chain(optax.stateless(clipped), adamw) if settings.clip else adamw
