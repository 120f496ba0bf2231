"""Matrices as pytrees, the one `linear` that applies them, and parameters described before loading."""

from pallas_kernels.matrices import BlockScaled, ByInput, Dense, Packed, Quantised
from zoo.weights.applying import InPlace, embed, linear, linears, map_matrices, map_named_matrices
from zoo.weights.dtypes import DTYPES, FP8, parse_dtype
from zoo.weights.specs import (
    Spec,
    block_scaled,
    matrix,
    scale_grid,
    size_in_bytes,
    stacked,
    thin_matrix,
    vector,
)

__all__ = [
    "DTYPES",
    "FP8",
    "BlockScaled",
    "ByInput",
    "Dense",
    "InPlace",
    "Packed",
    "Quantised",
    "Spec",
    "block_scaled",
    "embed",
    "linear",
    "linears",
    "map_matrices",
    "map_named_matrices",
    "matrix",
    "parse_dtype",
    "scale_grid",
    "size_in_bytes",
    "stacked",
    "thin_matrix",
    "vector",
]
