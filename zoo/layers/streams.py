"""Hyper-connections (mHC): a token has several residual streams, which each sublayer reads and remixes."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import matmul
from zoo.layers import ops
from zoo.layers.kernels import Forms
from zoo.layers.norms import unit_rms
from zoo.layers.steering import Ablation
from zoo.pytree import pytree
from zoo.weights import vector

Streams = Float[Array, "b t s d"]


@dataclass(frozen=True)
class StreamSizes:
    count: int
    rounds: int
    """Of Sinkhorn's normalisation. It has not converged, so the count is part of the model."""
    eps: float


@pytree
class Connections:
    """Each has three parts: for the shares read, the shares written, and the streams' mixing matrix."""

    weight: Float[Array, "2*s+s*s s*d"]
    bias: Float[Array, " 2*s+s*s"]
    scale: Float[Array, " 3"]

    @classmethod
    def specs(cls, sizes: StreamSizes, width: int) -> Self:
        outputs, bound = sizes.count * (2 + sizes.count), (sizes.count * width) ** -0.5
        weight = vector(outputs, sizes.count * width, low=-bound, high=bound)
        return cls(weight, vector(outputs, low=-1), vector(3, low=0.5))


class Shares(NamedTuple):
    reads: Float[Array, "b t s"]
    writes: Float[Array, "b t s"]
    carries: Float[Array, "b t s*s"]
    """Scores, from which `remix` makes the mixing matrix."""
    sizes: StreamSizes

    def read(self, x: Streams) -> Float[Array, "b t d"]:
        return sum(self.reads[..., i, None] * x[..., i, :] for i in range(x.shape[-2]))  # type: ignore[return-value]

    def written(
        self,
        x: Streams,
        y: Float[Array, "b t d"],
        forms: Forms,
        entering: Ablation | None,
        after: Ablation | None,
    ) -> Streams:
        """With an ablation of `y`, or of the streams after it is added."""
        from_y, from_all = (
            ablation and (ablation.directions, ablation.scale) for ablation in (entering, after)
        )
        return ops.remix(
            forms, (x, self.carries, self.writes, y), (from_y, from_all), self.sizes.rounds, self.sizes.eps
        )


def shares(p: Connections, x: Streams, sizes: StreamSizes, norm_eps: float) -> Shares:
    n = sizes.count
    mixed = matmul(unit_rms(x.reshape(*x.shape[:-2], -1), norm_eps), p.weight)
    scale = jnp.concatenate([jnp.full(size, p.scale[i]) for i, size in enumerate((n, n, n * n))])
    reads, writes, carries = jnp.split(mixed * scale + p.bias, [n, 2 * n], -1)
    return Shares(jax.nn.sigmoid(reads) + sizes.eps, 2 * jax.nn.sigmoid(writes), carries, sizes)
