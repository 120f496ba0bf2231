"""A zoo model inside a Flax Linen module, with a new head and an adapter, trained to spot reversed text.

python examples/flax_classifier.py [SOURCE]
"""

import sys
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import zoo
from zoo.training import combine, split

LENGTH = 24


class Classifier(nn.Module):
    """Its variables are the adapter and the head. The frozen model is an argument, so it is no constant."""

    classes: int

    @nn.compact
    def __call__(
        self, frozen: zoo.Model, tokens: jax.Array, mask: jax.Array, adapter: Any = None
    ) -> jax.Array:
        """`adapter` has the first values, for `init`."""
        trainable = self.variable("params", "adapter", lambda: adapter).value
        hidden, _ = combine(trainable, frozen).hidden(tokens, mask=mask)
        return nn.Dense(self.classes)(hidden.mean(1, where=mask[..., None]))


def examples(texts: list[list[int]], count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Padded pieces of the texts, which are reversed where the label is 1."""
    labels, sizes = rng.integers(2, size=count), rng.integers(LENGTH // 2, LENGTH + 1, size=count)
    pieces = []
    for ids in rng.choice(texts, count):
        at = rng.integers(len(ids) - LENGTH)
        pieces.append(ids[at : at + LENGTH])
    tokens = np.array([ids[::-1] if label else ids for ids, label in zip(pieces, labels, strict=True)])
    return tokens, np.arange(LENGTH) < sizes[:, None], labels


def main(source: str = "demo") -> float:
    model, rng = zoo.load(source), np.random.default_rng(0)
    texts = [x.token_ids for x in model.generate(["The"] * 16, max_new_tokens=200, stop_tokens=(), seed=0)]
    seen, unseen = texts[:12], texts[12:]
    (adapter, frozen), module, optimizer = split(model, "lora", rank=4), Classifier(2), optax.adam(3e-3)
    variables = module.init(jax.random.key(0), frozen, *examples(seen, 16, rng)[:2], adapter)

    @zoo.jit
    def step(variables: Any, moments: Any, frozen: zoo.Model, tokens: Any, mask: Any, labels: Any) -> Any:
        def loss(variables: Any) -> jax.Array:
            logits = module.apply(variables, frozen, tokens, mask)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        updates, moments = optimizer.update(jax.grad(loss)(variables), moments)
        return optax.apply_updates(variables, updates), moments

    moments = optimizer.init(variables)
    for _ in range(40):
        variables, moments = step(variables, moments, frozen, *examples(seen, 16, rng))
    tokens, mask, labels = examples(unseen, 200, rng)
    return float((module.apply(variables, frozen, tokens, mask).argmax(-1) == labels).mean())


if __name__ == "__main__":
    print(f"{main(*sys.argv[1:]):.0%} right on new text")
