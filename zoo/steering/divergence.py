"""How far one model's predictions lie from another's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from zoo.decoding.inputs import prompt_rows
from zoo.decoding.reading import require_finite
from zoo.decoding.room import capacity_for
from zoo.errors import ZooError
from zoo.model import Model
from zoo.placement.spreading import beside

_SHORT, _LONG = 32, 256


def kl(a: Model, b: Model, texts: Any) -> float:
    """The mean KL(a || b) in nats, over the predictions after every token of `texts`.

    `texts` is a string, a list of ids, or a list of those. One that is longer than a model's
    context is read in separate pieces.
    """
    if not isinstance(a, Model) or not isinstance(b, Model):
        raise ZooError("kl takes two models and then the texts.")
    rows, _ = prompt_rows(a, texts, "A text")
    if a.config.vocab_size != b.config.vocab_size or (b.tokenizer and prompt_rows(b, texts)[0] != rows):
        raise ZooError("The two models must have the same vocabulary and tokenizer.")
    if not (count := sum(map(len, rows))):
        raise ZooError("The texts have no tokens.")
    context = min(model.config.context or count for model in (a, b))
    total = sum(_total(a, b, ids[at : at + context]) for ids in rows for at in range(0, len(ids), context))
    require_finite(np.isfinite(total))
    return max(total / count, 0.0)


def _total(a: Model, b: Model, ids: list[int]) -> float:
    first, second = (model.init_state(1, capacity_for(model.config, len(ids))) for model in (a, b))
    total = 0.0
    for at in range(0, len(ids), _LONG):
        piece = ids[at : at + _LONG]
        width = _SHORT if len(piece) <= _SHORT else _LONG
        tokens, mask = np.resize(piece, (1, width)), np.arange(width)[None] < len(piece)
        (p, first), (q, second) = a.forward(tokens, first, mask=mask), b.forward(tokens, second, mask=mask)
        total += np.asarray(_each(p, beside(a, q)), np.float64)[mask].sum()
    return float(total)


@jax.jit
def _each(p: Float[Array, "*rows vocab"], q: Float[Array, "*rows vocab"]) -> Float[Array, "*rows"]:
    p, q = jax.nn.log_softmax(p), jax.nn.log_softmax(q)
    return (jnp.exp(p) * (p - q)).sum(-1)
