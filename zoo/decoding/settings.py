"""The settings of `generate`, checked and given to each row."""

import difflib
import math
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zoo.decoding.inputs import Decodable, is_listing, per_row, token_ids
from zoo.decoding.room import room_left
from zoo.errors import ZooError
from zoo.text.chat import Switches


class Number(NamedTuple):
    kind: type
    low: float
    high: float
    help: str


NUMBERS = {
    "max_new_tokens": Number(int, 0, 2**31 - 1, "the most tokens to generate"),
    "temperature": Number(float, 0, 1e6, "0 is greedy"),
    "top_k": Number(int, 0, 2**31 - 1, "keep the k likeliest tokens; 0 keeps all"),
    "top_p": Number(float, 1e-9, 1, "keep the likeliest tokens that reach this probability"),
    "min_p": Number(float, 0, 1, "drop tokens below this share of the likeliest one's probability"),
    "presence_penalty": Number(float, -1e9, 1e9, "taken from the logit of each token already generated"),
    "frequency_penalty": Number(float, -1e9, 1e9, "the same, times the token's count"),
    "penalty_decay": Number(float, 0, 1, "multiplies the counts after each token"),
    "seed": Number(int, 0, 2**63 - 1, "makes sampling repeatable"),
    "logprobs": Number(int, 0, 2**31 - 1, "report each token's log-probability and the n likeliest"),
    "draft_tokens": Number(int, 0, 31, "GLM: guess this many tokens a pass, with the NextN block"),
    "q": Number(float, 0, 1, "ALoDLM: end a step once its open rows have halted with this mean probability"),
    "tau": Number(float, 0, 1e30, "ALoDLM: commit the rows whose entropy and penalty sum to less than this"),
    "position_penalty": Number(float, 0, 1e30, "ALoDLM: the penalty per slot from the first masked one"),
    "window_size": Number(int, 1, 1024, "ALoDLM: the slots that a step may fill"),
}
MODES = ("entropy", "left1")
_OTHERS = ("mode", "logit_bias", "stop", "stop_tokens", "state", "keep_state")
_INAPPLICABLE = {
    "tokens": ("mode", "q", "tau", "position_penalty", "window_size"),
    "looped": ("presence_penalty", "frequency_penalty", "penalty_decay"),
}


@dataclass(frozen=True)
class Settings:
    """One row's. Bias, stops, drafts, mode and window are the same in every row of a call."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    logit_bias: Mapping[int, float]
    stop: tuple[str, ...]
    stop_tokens: tuple[int, ...]
    keep_state: bool
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_decay: float = 1.0
    logprobs: int | None = None
    draft_tokens: int = 0
    mode: str = "entropy"
    q: float = 0.5
    tau: float = 0.4
    position_penalty: float = 0.0
    window_size: int = 16


def settings_for(
    model: Decodable, given: Mapping[str, Any], used: Sequence[int], batched: bool
) -> list[Settings]:
    """Each row's settings: the model's defaults under those `given`, where `None` means unset.

    `used` has the tokens that each row will have read before it generates.
    """
    network, rows = model.network, len(used)
    given = {
        name: value for name, value in given.items() if value is not None or name not in (*NUMBERS, *_OTHERS)
    }
    known = [name for name in (*NUMBERS, *_OTHERS) if name not in _INAPPLICABLE[network.family.decoding]]
    for name in given.keys() - known:
        close = [] if name in NUMBERS else difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(known)}."
        hint = "It belongs to chat." if name in Switches._fields else hint
        hint = "Image input is not implemented." if name.startswith(("image", "pixel", "video")) else hint
        raise ZooError(f"{name!r} is not a setting of {network.config.name}. {hint}")
    shared = _shared(model, given, batched)
    if not is_listing(seed := given.get("seed", secrets.randbits(62))):
        given["seed"] = [(checked("seed", seed) + row) % 2**63 for row in range(rows)]
    columns = {name: per_row(given[name], rows, name) for name in NUMBERS if name in given}
    columns["seed"] = [secrets.randbits(62) if seed is None else seed for seed in columns["seed"]]

    def of(row: int) -> Settings:
        own = {name: checked(name, x[row]) for name, x in columns.items() if x[row] is not None}
        if (room := room_left(network.config, used[row], own.get("max_new_tokens"))) is not None:
            own.setdefault("max_new_tokens", min(room, model.defaults.max_new_tokens))
        if network.family.decoding == "looped" and not own["max_new_tokens"]:
            if not room:
                raise ZooError(
                    f"The prompt has {used[row]} tokens, and the context holds {used[row]}. Shorten it."
                )
            raise ZooError("ALoDLM needs a max_new_tokens of 1 or more. To only read a prompt, use prefill.")
        own.setdefault("position_penalty", 0.05 * own.get("tau", Settings.tau))
        return Settings(**shared | own)

    settings = [of(row) for row in range(rows)]
    for name in ("window_size", "draft_tokens"):
        if len({getattr(row, name) for row in settings}) > 1:
            raise ZooError(f"The rows of a batch must share one {name}.")
    if settings[0].draft_tokens and not network.family.drafting(network.config):
        raise ZooError(f"draft_tokens needs a NextN block, and this {network.config.name} has none.")
    return settings


def _shared(model: Decodable, given: Mapping[str, Any], batched: bool) -> dict[str, Any]:
    vocab, tokenizer = model.network.config.vocab_size, model.tokenizer
    stops = stop_strings(given.get("stop"))
    if stops and tokenizer is None:
        raise ZooError("Stop strings need a tokenizer. Pass `tokenizer=` to load, or use stop_tokens.")
    if (mode := given.get("mode", Settings.mode)) not in MODES:
        raise ZooError(f"mode must be one of {MODES} for all the rows, not {mode!r}.")
    if is_listing(keep_state := given.get("keep_state", not batched)):
        raise ZooError("keep_state must be True or False, for all the rows.")
    stop_tokens = token_ids(
        _as_list(given.get("stop_tokens", model.defaults.stop_tokens)), vocab, "stop_tokens"
    )
    markers = tokenizer.markers if tokenizer else {}  # They leave no text in which to find them.
    return {name: getattr(model.defaults, name) for name in NUMBERS if hasattr(model.defaults, name)} | {
        "mode": mode,
        "logit_bias": _logit_bias(given.get("logit_bias", {}), vocab),
        "stop": stops,
        "stop_tokens": (*stop_tokens, *(markers[text] for text in stops if text in markers)),
        "keep_state": bool(keep_state),
    }


def checked(name: str, value: Any, table: Mapping[str, Number] = NUMBERS) -> Any:
    """`value` as a plain number, if it is in range for the setting `name`."""
    kind, low, high, _ = table[name]
    try:
        number = np.asarray(None if isinstance(value, list) else value)
    except TypeError:  # A JAX key, or a tracer.
        number = np.asarray(None)
    if (
        number.ndim
        or number.dtype.kind not in ("iu" if kind is int else "iuf")
        or not low <= number.item() <= high
    ):
        what = "a whole number" if kind is int else "a number"
        raise ZooError(f"{name} must be {what} from {low} to {high}, not {reprlib.repr(value)}.")
    return kind(number)


def stop_strings(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else tuple(_as_list(stop))
    if not all(isinstance(text, str) and text for text in stops):
        raise ZooError(f"stop must be non-empty strings, not {stop!r}. Ids go in stop_tokens.")
    return stops


def _as_list(value: Any) -> list[Any]:
    return list(value) if is_listing(value) or isinstance(value, set | frozenset) else [value]


def _logit_bias(bias: Any, vocab: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise ZooError(f"logit_bias must map token ids to numbers, not {bias!r}.")
    for token, value in bias.items():
        if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf" or not -math.inf <= value <= 1e30:
            raise ZooError(f"logit_bias[{token!r}] must be a finite number or -inf, not {value!r}.")
    if sum(value < -3e38 for value in bias.values()) == vocab:
        raise ZooError("logit_bias bans every token.")
    return dict(zip(token_ids(list(bias), vocab, "logit_bias"), map(float, bias.values()), strict=True))
