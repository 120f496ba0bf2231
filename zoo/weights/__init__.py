"""Matrices as pytrees, the one `linear` that applies them, and parameters described before loading."""

from zoo.weights.dense import (
    BlockScaled,
    Dense,
    InPlace,
    embed,
    linear,
    linears,
    map_matrices,
    map_named_matrices,
)
from zoo.weights.dtypes import DTYPES, FP8, parse_dtype
from zoo.weights.specs import (
    Spec,
    block_scaled,
    materialize,
    matrix,
    scale_grid,
    size_in_bytes,
    stacked,
    vector,
)

__all__ = [
    "DTYPES",
    "FP8",
    "BlockScaled",
    "Dense",
    "InPlace",
    "Spec",
    "block_scaled",
    "embed",
    "linear",
    "linears",
    "map_matrices",
    "map_named_matrices",
    "materialize",
    "matrix",
    "parse_dtype",
    "scale_grid",
    "size_in_bytes",
    "stacked",
    "vector",
]
