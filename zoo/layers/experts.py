"""A mixture of SwiGLU experts. A router chooses a few for each token."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from pallas_kernels import Home, matmul
from zoo.layers.dispatch import Choices, run_experts
from zoo.layers.kernels import Forms
from zoo.layers.swiglu import SwiGLU, swiglu
from zoo.pytree import pytree
from zoo.weights import stacked, vector


@dataclass(frozen=True)
class ExpertSizes:
    count: int
    active: int
    width: int
    shared_width: int
    scale: float
    normalised: bool
    """Whether a token's weights sum to `scale`."""


@pytree
class Experts:
    router: Float[Array, "e d"]
    router_bias: Float[Array, " e"]
    """It shifts the choice, and not the weights."""
    routed: SwiGLU
    shared: SwiGLU

    @classmethod
    def specs(cls, sizes: ExpertSizes, width: int) -> Self:
        bound = (3 / width) ** 0.5
        return cls(
            router=vector(sizes.count, width, low=-bound, high=bound),
            router_bias=vector(sizes.count, high=0.01),
            routed=stacked(sizes.count, SwiGLU.specs(width, sizes.width)),
            shared=SwiGLU.specs(width, sizes.shared_width),
        )


def mix_experts(
    stack: Experts,
    layer: Array,
    x: Float[Array, "b t d"],
    real: Bool[Array, "b t"],
    sizes: ExpertSizes,
    limit: float | None,
    forms: Forms,
) -> Float[Array, "b t d"]:
    """Apply one layer of `stack`. A layer's experts are too large to be taken out of it."""
    router, bias = Home((stack.router, stack.router_bias), layer).read()
    rows = x.reshape(-1, x.shape[-1])
    scores = jax.nn.sigmoid(matmul(rows, router))
    chosen = lax.top_k(scores + bias, sizes.active)[1]
    weights = jnp.take_along_axis(scores, chosen, -1)
    weights *= sizes.scale / (weights.sum(-1, keepdims=True) + 1e-20 if sizes.normalised else 1)
    chosen = jnp.where(real.reshape(-1, 1), chosen, sizes.count)

    routed = run_experts(stack.routed, Choices(layer, rows, chosen, weights), limit, forms)
    return routed.reshape(x.shape) + swiglu(forms.layer(stack.shared, layer), x, limit)
