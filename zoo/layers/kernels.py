"""The forms that a model's hot loops take. They are chosen at load, never while tracing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import jax
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import Backend, Home, backends
from zoo.weights import Dense, InPlace, Quantised, map_matrices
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
    quantised: backends.Backend = "xla"
    """`matmul`, for quantised matrices."""
    sparse: backends.Backend = "xla"
    """`matmul` of one row that is mostly zeros. With a kernel, the matrices for those are held by input."""
    peaks: backends.Backend = "xla"
    step: backends.Backend = "xla"
    """`wkv` of one token, with the element-wise work around it."""
    gradient: Literal["xla", "triton"] = "xla"
    """Of the recurrence."""
    unroll_layers: bool = False
    mesh: jax.sharding.Mesh | None = None
    training: Literal["inputs", "products"] | None = None
    """What the gradient keeps of each layer; it redoes the rest. With this, no layer writes to memory."""

    def rematerialised(self, layer: Callable[..., Tree]) -> Callable[..., Tree]:
        policy = _is_large_product if self.training == "products" else None
        return jax.checkpoint(layer, policy=policy) if self.training else layer

    def bind(self, params: Tree, stack: Tree | None = None, layer: ArrayLike = 0) -> Tree:
        """`params`, which may be one layer of `stack`, ready for `linear` to apply in this form."""
        if self.matmul == self.quantised == "xla":
            return params

        def placed(weight: Dense, whole: Dense) -> Dense | InPlace:
            if self.mesh and weight.split is None:
                return weight
            stack, at = (weight, 0) if is_offloaded(whole) else (whole, layer)
            backend = self.quantised if isinstance(weight, Quantised) else self.matmul
            return InPlace(weight, Home(lax.stop_gradient(stack), at), backend, self.mesh)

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
    stride: int | None = None
    """The tokens of one decoding program, where a loop whose length is data would wait for the host."""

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
        return self.decode.matmul == "numba" or "xla" not in (self.decode.sparse, self.decode.matmul)


def _is_large_product(primitive: Any, *inputs: Any, **details: Any) -> bool:
    """With a matrix that is not thin."""
    if primitive is not lax.dot_general_p:
        return False
    (summed, _), (batched, _) = details["dimension_numbers"]
    return not batched and math.prod(inputs[0].shape[axis] for axis in summed) >= 256
