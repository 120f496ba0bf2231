"""The forms that a model's hot loops take. They are chosen at load, never while tracing."""

from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import Backend, Home, backends
from zoo.weights import Dense, InPlace, Packed, map_matrices
from zoo.weights.offloaded import is_offloaded, layer_of

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Forms:
    """The defaults are plain JAX, which runs on every device."""

    matmul: backends.Backend = "xla"
    wkv: Backend = "xla"
    attention: backends.Backend = "xla"
    streams: backends.Backend = "xla"
    experts: backends.Backend = "xla"
    layers: backends.Backend = "xla"
    """Of one token of one sequence, in a family that has fused layers."""
    int4: backends.Backend = "xla"
    unroll_layers: bool = False
    mesh: jax.sharding.Mesh | None = None

    def bind(self, params: Tree, stack: Tree | None = None, layer: ArrayLike = 0) -> Tree:
        """`params`, which may be one layer of `stack`, ready for `linear` to apply in this form."""
        if self.matmul == self.int4 == "xla":
            return params

        def placed(weight: Dense, whole: Dense) -> InPlace:
            stack, at = (weight, 0) if is_offloaded(whole) else (whole, layer)
            return InPlace(
                weight,
                Home(lax.stop_gradient(stack), at),
                self.int4 if isinstance(weight, Packed) else self.matmul,
            )

        return map_matrices(placed, params, stack or params)

    def layer(self, stack: Tree, layer: ArrayLike) -> Tree:
        """One layer of `stack`, bound."""
        return self.bind(layer_of(stack, layer), stack, layer)


@dataclass(frozen=True)
class Kernels:
    decode: Forms = Forms()
    prefill: Forms = Forms()
    cache_dtype: str | None = None
    """If it is not that of the matrices."""

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        mesh = {"mesh": self.mesh and dict(self.mesh.shape)}
        return vars(self) | {"decode": vars(self.decode) | mesh, "prefill": vars(self.prefill) | mesh}

    def for_length(self, length: int) -> Forms:
        return self.decode if length == 1 else self.prefill

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        return self.decode.mesh

    @property
    def skips_zeros(self) -> bool:
        """Whether decoding gains from holding a matrix by input."""
        return self.decode.matmul == "numba"
