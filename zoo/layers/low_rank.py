"""A matrix as the product of two thin ones."""

from typing import Self

from zoo.pytree import pytree
from zoo.weights import Dense, thin_matrix


@pytree
class LowRank:
    down: Dense
    up: Dense

    @classmethod
    def specs(cls, width: int, rank: int, outputs: int | None = None) -> Self:
        return cls(thin_matrix(rank, width), thin_matrix(outputs or width, rank, gain=0.5))
