"""What decoding and scoring return."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from zoo.models import State

StopReason = Literal["eos", "stop", "length"]


@dataclass(frozen=True)
class Logprobs:
    """One generated token's log-probability and the likeliest ids', from the raw logits."""

    token_id: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True, eq=False)
class Result:
    text: str
    """It ends before a stop string. It is empty if the model has no tokenizer."""
    reasoning: str | None
    token_ids: list[int] = field(repr=False)
    """Through the token that completed a stop string, and without a stop token."""
    stop_reason: StopReason
    state: State | None = field(repr=False)
    """After the prompt and exactly `token_ids`."""
    logits: np.ndarray = field(repr=False)
    """Raw, for the token after `token_ids`."""
    logprobs: list[Logprobs] | None = field(repr=False)
    prompt_tokens: int
    generated_tokens: int
    prefill_seconds: float = field(repr=False)
    wall_seconds: float = field(repr=False)
    """Prefill and decoding. In a batch, the times are those of all the rows decoded together."""
    tokens_per_second: float = field(repr=False)
    compile_seconds: float = field(repr=False)
    """Kept out of the other times."""

    def to_dict(self) -> dict[str, Any]:
        """Everything but `state` and `logits`, as JSON values."""
        plain = {key: value for key, value in vars(self).items() if key not in ("state", "logits")}
        return plain | ({"logprobs": list(map(dataclasses.asdict, self.logprobs))} if self.logprobs else {})


@dataclass(frozen=True)
class Piece:
    """One step of a stream. The last piece has no token; it brings held-back text and the result."""

    text: str
    reasoning: str
    token_ids: list[int]
    generated_tokens: int
    logprobs: list[Logprobs] | None = None
    result: Result | None = None


@dataclass(frozen=True, eq=False)
class Score:
    """The tokens that were scored, and the natural log of each one's probability."""

    token_ids: list[int]
    logprobs: np.ndarray
    likeliest: np.ndarray
    """Whether each was the model's first choice."""
    bytes: int | None = None
    """Of those tokens in UTF-8, if they came as a string."""

    @property
    def bits_per_byte(self) -> float | None:
        return (
            None
            if self.bytes is None
            else float(-self.logprobs.sum(dtype=np.float64) / math.log(2) / self.bytes)
        )

    @property
    def perplexity(self) -> float:
        loss = -self.logprobs.mean(dtype=np.float64)
        return math.exp(loss) if loss < 700 else math.inf

    def __repr__(self) -> str:
        return f"Score({len(self.token_ids)} tokens, perplexity={self.perplexity:.4g})"
