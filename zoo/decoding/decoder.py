"""What the kinds of decoding share. Each runs blocks of steps on the device, and hands the host tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from zoo.decoding.reading import read
from zoo.decoding.result import Result
from zoo.decoding.room import capacity_for, resized
from zoo.decoding.sampler import Sampler
from zoo.decoding.settings import Settings
from zoo.models import Network, State, stack_states
from zoo.models.state import as_words
from zoo.placement.compiler import Clock, Program
from zoo.placement.spreading import beside, first_process

LONGEST_BLOCK = 64


class Rules(NamedTuple):
    """What stays fixed for a call."""

    sampler: Sampler
    keys: UInt32[Array, "b 2"]
    stop_tokens: Bool[Array, " vocab"]

    @classmethod
    def of(cls, rows: Sequence[Settings], vocab: int) -> Self:
        bias, stops = np.zeros(vocab, np.float32), np.zeros(vocab, bool)
        bias[list(rows[0].logit_bias)] = list(rows[0].logit_bias.values())
        stops[list(rows[0].stop_tokens)] = True
        columns = {
            name: np.array([getattr(row, name) for row in rows], np.int32 if name == "top_k" else np.float32)
            for name in Sampler._fields
            if name != "logit_bias"
        }
        keys = np.concatenate([as_words(row.seed) for row in rows])
        return cls(Sampler(**columns, logit_bias=bias), keys, stops)  # type: ignore[arg-type]

    def keys_at(self, places: Int[Array, " b"]) -> Array:
        """A draw depends only on its row's seed and its place in the output."""
        return jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(self.keys, impl="threefry2x32"), places)


class Draws(NamedTuple):
    """Tokens, with their log-probabilities if those were asked for."""

    tokens: Int[Array, "*rows"]
    logprobs: Float[Array, "*rows"] | None = None
    top_logprobs: Float[Array, "*rows n"] | None = None
    top_tokens: Int[Array, "*rows n"] | None = None

    @classmethod
    def of(cls, tokens: Int[Array, "*rows"], logits: Float[Array, "*rows vocab"], top: int | None) -> Self:
        if top is None:
            return cls(tokens)
        logprobs = jax.nn.log_softmax(logits)
        return cls(
            tokens, jnp.take_along_axis(logprobs, tokens[..., None], -1)[..., 0], *lax.top_k(logprobs, top)
        )

    @classmethod
    def blank(cls, rows: tuple[int, ...], top: int | None) -> Self:
        tokens = jnp.zeros(rows, jnp.int32)
        return jax.tree.map(jnp.zeros_like, cls.of(tokens, jnp.zeros((*rows, top or 1), jnp.float32), top))  # type: ignore[no-any-return]


class Decoder(ABC):
    """Decodes rows together. Making one reads their prompts."""

    def __init__(
        self,
        network: Network,
        prompts: Sequence[list[int]],
        states: Sequence[State],
        settings: Sequence[Settings],
        clock: Clock,
    ) -> None:
        self.network, self.clock, vocab = network, clock, network.config.vocab_size
        spare = _bucket(len(prompts)) - len(prompts)  # Copies of the last row, with nothing to generate.
        self.settings = [*settings, *[settings[-1]] * spare]
        self.budget = np.array([row.max_new_tokens for row in settings] + [0] * spare, np.int32)
        self.generated, self.ended = np.zeros_like(self.budget), np.zeros(len(self.budget), bool)
        rules = Rules.of(self.settings, vocab)
        rules = rules._replace(sampler=rules.sampler.pruned()) if network.kernels.stride else rules
        self.rules = beside(network, first_process(network.kernels.mesh, rules))
        self.top = max((min(s.logprobs, vocab) for s in settings if s.logprobs is not None), default=None)

        rows, _ = read(network, prompts, states, clock, room=min(self.reach, int(self.budget.max())))
        self.prefill_seconds = clock.seconds
        self.prompted = [row.replace(memory=None, history=np.array(row.history)) for row in rows]
        self.start = np.array([row.length.item() for row in rows] + [0] * spare)
        rows = [row.replace(origin=None) for row in rows + rows[-1:] * spare]
        owned = len(rows) == 1 and rows[0].capacity  # `read` has copied it.
        self.state = rows[0] if owned else _joined(clock, network, rows)
        """The decoder's own copy, which each block takes as a donation."""

    @property
    def reach(self) -> int:
        """How far beyond the tokens generated so far one block may write in a cache."""
        return LONGEST_BLOCK

    @property
    def running(self) -> bool:
        return bool((~self.ended & (self.generated < self.budget)).any())

    def run(self, steps: int) -> Draws:
        """Take up to `steps` steps. The draws are `[n, b]`, and a row's count is its gain in `generated`."""
        needed = (self.start + np.minimum(self.generated + self.reach, self.budget)).max()
        if (capacity := capacity_for(self.network.config, needed)) > (self.state.capacity or 0):
            self.state = resized(self.clock, self.network, self.state, capacity)
        return self._run(first_process(self.network.kernels.mesh, np.int32(steps)))

    def cut(self, counts: dict[int, int]) -> None:
        """End some rows at these counts of tokens, which the last block reached."""
        self.budget = self.budget.copy()
        self.budget[list(counts)] = list(counts.values())

    @abstractmethod
    def _run(self, steps: np.int32) -> Draws: ...

    @abstractmethod
    def finish(self, ids: Sequence[list[int]]) -> tuple[np.ndarray, Sequence[State | None]]:
        """Each row's next logits and, if it is to be kept, its state after exactly `ids`."""

    def result(self, row: int, texts: list[str], **fields: Any) -> Result:
        """`texts` has each token's text."""
        return Result(**fields)

    def _rows(self) -> list[State]:
        return [self.state] if len(self.budget) == 1 else _parted(self.clock, self.network, self.state)


def _bucket(rows: int) -> int:
    """The batch size to compile for: a power of two up to 16, then a multiple of 16."""
    return 1 << (rows - 1).bit_length() if rows <= 16 else rows + -rows % 16


_joined: Program[State] = Program(lambda network, rows: jax.tree.map(jnp.copy, stack_states(rows)))
_parted: Program[list[State]] = Program(lambda network, state: list(state))
head = Program(Network.head)
