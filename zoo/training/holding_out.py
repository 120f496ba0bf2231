"""Setting some of the data aside, to measure what training does to text that it has not seen."""

from itertools import chain
from numbers import Real
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.model import Model
from zoo.training.data import Packs, pack, read_examples

_SHARE, _MOST_ROWS = 0.05, 32


def parted(
    model: Model, data: Any, held_out: Any, length: int, *, packed: bool, seed: int
) -> tuple[Packs, Packs]:
    """The rows to train on, with all that was dropped; and the rows held out, of which there may be none."""
    if isinstance(held_out, Real) and not 0 <= float(held_out) < 1:
        raise ZooError(f"held_out must be data, or a share from 0 to below 1, not {held_out}.")
    groups, dropped = read_examples(model, data, length)
    if held_out is None or isinstance(held_out, Real):
        groups = [groups[i] for i in np.random.default_rng(seed).permutation(len(groups))]
        count = (
            int(len(groups) * _SHARE)
            if held_out is None
            else min(int(np.ceil(len(groups) * float(held_out))), len(groups) - 1)
        )
        if held_out is None:
            sizes = np.cumsum(
                [sum(len(x.tokens) if packed else length for x in group) for group in groups[:count]]
            )
            count = min(count, max(int(sizes.searchsorted(_MOST_ROWS * length, "right")), 1))
        groups, aside = groups[count:], groups[:count]
    else:
        aside, more = read_examples(model, held_out, length, "held-out data set")
        dropped += more
    seen, unseen = (pack(list(chain(*side)), length, packed, seed) for side in (groups, aside))
    return Packs(seen, length, dropped), Packs(unseen, length)
