"""The names of the ways to run an op."""

from typing import Literal, TypeGuard, get_args

Mosaic = Literal["pallas", "overlapped", "interpret"]
"""`"overlapped"` lets a kernel start while the one before it ends, which needs Hopper or later.
`"interpret"` runs it on a CPU, and looks for races."""
Backend = Literal["xla", "numba", "cudnn", Mosaic]
"""An op leaves to plain JAX what its backend has no kernel for."""


def is_mosaic(backend: str) -> TypeGuard[Mosaic]:
    return backend in get_args(Mosaic)
