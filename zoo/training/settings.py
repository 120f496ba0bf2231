"""The settings of `train`, with their defaults and limits."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from zoo.decoding.settings import NUMBERS as _SAMPLING
from zoo.decoding.settings import Number, checked
from zoo.errors import ZooError
from zoo.training.methods import check_method

_MOST = 2**31 - 1
NUMBERS = {
    "steps": Number(int, 1, _MOST, "of the optimiser, in place of epochs"),
    "epochs": Number(float, 1e-9, 1e6, "passes over the data"),
    "length": Number(int, 2, 2**20, "the tokens in a row"),
    "batch_size": Number(int, 1, 2**16, "the rows that run together"),
    "accumulate": Number(int, 1, 2**16, "the batches in a step"),
    "learning_rate": Number(
        float, 1e-12, 1e30, "its peak; by default 2e-4 for lora, 2e-5 for full, 0.01 for state"
    ),
    "warmup": Number(float, 0, 1, "the share of the steps in which the rate rises"),
    "weight_decay": Number(float, 0, 1e3, "AdamW's, on matrices"),
    "clip": Number(float, 0, 1e30, "the largest norm of a gradient; 0 is no limit"),
    "rank": Number(int, 1, 4096, "LoRA's; by default 16"),
    "alpha": Number(float, 1e-9, 1e6, "LoRA's product is scaled by alpha / rank; by default, twice the rank"),
    "seed": _SAMPLING["seed"]._replace(help="for the order of the data, new adapters and ALoDLM's noise"),
    "evaluate_every": Number(int, 1, _MOST, "steps; by default, a tenth of the run"),
    "save_every": Number(int, 1, _MOST, "steps; by default, whenever five minutes have passed"),
}
_RATES = {"lora": 2e-4, "full": 2e-5, "state": 1e-2}


@dataclass(frozen=True)
class Settings:
    method: str
    learning_rate: float
    steps: int | None = None
    epochs: float = 1.0
    length: int = 512
    batch_size: int = 1
    accumulate: int = 1
    warmup: float = 0.03
    weight_decay: float = 0.01
    clip: float = 1.0
    rank: int | None = None
    alpha: float | None = None
    seed: int = 0
    evaluate_every: int | None = None
    save_every: int | None = None

    @classmethod
    def of(cls, method: str, given: Mapping[str, Any]) -> Self:
        """`None` is the default."""
        check_method(method)
        for name in given.keys() - NUMBERS.keys():
            close = difflib.get_close_matches(name, NUMBERS, 1)
            raise ZooError(
                f"train has no setting {name!r}. "
                + (f"Did you mean {close[0]!r}?" if close else f"It has: {', '.join(NUMBERS)}.")
            )
        numbers = {name: checked(name, x, NUMBERS) for name, x in given.items() if x is not None}
        if {"steps", "epochs"} <= numbers.keys():
            raise ZooError("Give steps or epochs, and not both.")
        for name in sorted({"rank", "alpha"} & numbers.keys()) if method != "lora" else ():
            raise ZooError(f"{name} is LoRA's, and the method is {method!r}. Leave it unset.")
        numbers.setdefault("learning_rate", _RATES[method])
        return cls(method, **numbers)
