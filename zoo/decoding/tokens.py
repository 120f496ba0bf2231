"""Decoding one token after another."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from zoo.decoding.decoder import LONGEST_BLOCK, Decoder, Draws, Rules, head
from zoo.decoding.reading import continued, require_finite
from zoo.decoding.sampler import Counts, sample
from zoo.layers.cache import map_caches, with_caches
from zoo.models import Network, State
from zoo.placement.compiler import Program
from zoo.placement.spreading import beside


class Progress(NamedTuple):
    """What passes from block to block, beside the state."""

    counts: Counts
    generated: Int[Array, " b"]
    ended: Bool[Array, " b"]
    """By drawing a stop token."""
    finite: Bool[Array, ""]
    drafts: Int[Array, "b 2"]
    """Those made and those accepted, in speculative decoding."""

    def running(self, budget: Int[Array, " b"]) -> Bool[Array, " b"]:
        return ~self.ended & (self.generated < budget) & self.finite

    def draw(self, network: Network, rules: Rules, logits: Float[Array, "b vocab"]) -> Int[Array, " b"]:
        keys = rules.keys_at(self.generated)
        return sample(rules.sampler, keys, logits, self.counts, tempers_first=network.family.tempers_first)

    def taking(
        self, tokens: Int[Array, " b"], logits: Array, rules: Rules, rows: Bool[Array, " b"]
    ) -> tuple["Progress", Bool[Array, " b"]]:
        """After these `rows` drew `tokens`; and the rows that keep theirs, since it is no stop token."""
        ends = rows & rules.stop_tokens[tokens]
        kept, finite = rows & ~ends, self.finite & jnp.isfinite(logits.sum())
        counts = jax.tree.map(
            partial(jnp.where, kept[:, None]), self.counts.add(tokens, rules.sampler), self.counts
        )
        return Progress(counts, self.generated + kept, self.ended | ends, finite, self.drafts), kept


class TokenDecoder(Decoder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        shape = (len(self.budget), self.network.config.vocab_size)
        counts = Counts(np.zeros(shape, bool), np.zeros(shape, np.float32))  # type: ignore[arg-type]
        drafts = np.zeros((len(self.budget), 2), np.int32)
        self._progress: Any = Progress(counts, self.generated, self.ended, np.True_, drafts)  # type: ignore[arg-type]

    def _run(self, steps: np.int32) -> Draws:
        if self.settings[0].stop:  # A cache is cut back by its length alone, so it needs no copy.
            keyless = map_caches(lambda cache: None, self.state)
            self._before = _copied(self.clock, self.network, keyless), self._progress, self.generated, steps
        self.state, p, draws = self._block(steps)
        found, self.generated, self.ended, finite = jax.device_get((draws, p.generated, p.ended, p.finite))
        self._progress = p
        require_finite(finite)
        return Draws(*found)

    def _block(self, steps: np.int32) -> tuple[State, Progress, Draws]:
        def run(state: State, progress: Progress, budget: Any, steps: Any) -> tuple[State, Progress, Draws]:
            return _decode(self.clock, self.network, state, progress, self.rules, budget, steps, top=self.top)

        if (stride := self.network.kernels.stride) is None:
            return run(self.state, self._progress, self.budget, steps)
        state, p, queued = self.state, self._progress, list[tuple[Progress, Draws]]()
        budget, left = beside(self.network, self.budget), (self.budget - self.generated).max()
        for _ in range(0, max(min(int(steps), int(left)), 1), stride):
            # The device has the next call to work on while the host looks at this one.
            if len(queued) > 1 and not jax.device_get(queued[-2][0]).running(self.budget).any():
                break
            state, p, draws = run(state, p, budget, None)
            queued.append((p._replace(counts=None), draws))  # type: ignore[arg-type]
        return state, p, jax.tree.map(lambda *parts: np.concatenate(parts), *(draws for _, draws in queued))

    def cut(self, counts: dict[int, int]) -> None:
        """A recurrent state cannot be cut back, so the block is redone with less budget."""
        super().cut(counts)
        if (self.generated > self.budget).any():
            state, self._progress, self.generated, steps = self._before
            self.state = with_caches(state, self.state)
            self._run(steps)

    def finish(self, ids: Sequence[list[int]]) -> tuple[np.ndarray, Sequence[State | None]]:
        logits = np.asarray(head(self.clock, self.network, self.state.hidden))
        if not self.settings[0].keep_state:
            return logits, [None] * len(ids)
        return logits, list(map(continued, self.prompted, self._rows(), ids))


def _decode_block(
    network: Network,
    state: State,
    progress: Progress,
    rules: Rules,
    budget: Int[Array, " b"],
    steps: Array | None,
    *,
    top: int | None,
) -> tuple[State, Progress, Draws]:
    """Up to `steps` tokens a row. Without `steps` it takes one stride, and never waits for the host."""

    def step(loop: tuple[Array, State, Progress, Draws]) -> tuple[Array, State, Progress, Draws]:
        i, state, p, draws = loop
        logits = network.head(state.hidden)
        tokens = p.draw(network, rules, logits)
        p, kept = p.taking(tokens, logits, rules, p.running(budget))
        _, state = network.advance(tokens[:, None], state, kept[:, None])
        draws = jax.tree.map(lambda rows, row: rows.at[i].set(row), draws, Draws.of(tokens, logits, top))
        return i + 1, state, p, draws

    stride = network.kernels.stride
    start = jnp.int32(0), state, progress, Draws.blank((stride or LONGEST_BLOCK, len(budget)), top)
    if steps is None:
        return lax.scan(lambda loop, _: (step(loop), None), start, length=stride)[0][1:]
    return lax.while_loop(lambda loop: (loop[0] < steps) & loop[2].running(budget).any(), step, start)[1:]


_decode = Program(_decode_block, donate=(1,))
_copied: Program[State] = Program(lambda network, state: jax.tree.map(jnp.copy, state))
