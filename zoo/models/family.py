"""A family is a record of pure functions. Everything above this package works through it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from jaxtyping import Array

from zoo.errors import ZooError
from zoo.layers.kernels import Kernels
from zoo.layers.steering import Hooks
from zoo.layers.timeline import Timeline
from zoo.weights import Dense


class Config(Protocol):
    """What every family's config has. It is a frozen dataclass of JSON values."""

    @property
    def name(self) -> str: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def layers(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def context(self) -> int | None:
        """The most tokens that it can read, if it keeps them in a cache."""


@dataclass(frozen=True)
class Defaults:
    """The settings that apply where a caller gives none."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_new_tokens: int = 256
    stop_tokens: tuple[int, ...] = ()
    thinking: bool | None = None
    """For a chat format that has the switch."""


class Recurrence(NamedTuple):
    """The sizes at which a model calls `pallas_kernels.wkv`."""

    heads: int
    size: int
    low_rank: bool


class Heads(NamedTuple):
    """The sizes at which a model calls `pallas_kernels.attend` with keys and values of its own."""

    heads: int
    key_heads: int
    size: int


class Drafting(NamedTuple):
    """A cheap guess at the next tokens, and a pass over guesses that can be partly taken back."""

    draft: Callable[[Any, Any, Array, Array, Any, Timeline, Kernels], tuple[Array, Any]]
    """`(config, params, tokens, before, memory, timeline, kernels)`: from the final hidden vectors
    `before` the tokens, guesses at their own. Of the new memory, only the caches may outlive the drafts."""
    verify: Callable[[Any, Any, Array, Any, Timeline, Kernels, Hooks], tuple[Array, Any, Any]]
    """Like `hidden`, but it writes only to caches, and gives a journal of the rest in place of the hooks."""
    keep: Callable[[Any, Any, Any, Timeline, Kernels], Any]
    """`(config, memory, journal, timeline, kernels)`: the memory after the tokens that `timeline` keeps."""


@dataclass(frozen=True)
class Family:
    name: str
    config_type: type[Any]
    presets: Mapping[str, Config]
    """Released shapes, by the names that `zoo.random` takes."""
    defaults: Defaults
    specs: Callable[[Any], Any]
    """`(config)`: the params, with a `Spec` at each leaf."""
    init_memory: Callable[[Any, Any, int], Any]
    """`(config, params, batch)`: what the layers hold before any token, as `[layers, batch, ...]`."""
    hidden: Callable[[Any, Any, Array, Any, Timeline, Kernels, Hooks], tuple[Array, Any, Hooks]]
    """`(config, params, tokens, memory, timeline, kernels, hooks)`: final vectors, memory and hooks."""
    head: Callable[[Any], Dense]
    """`(params)`: the matrix that turns final hidden vectors into logits."""
    recurrence: Callable[[Any], Recurrence | None] = lambda config: None
    heads: Callable[[Any], Heads | None] = lambda config: None
    fused: Callable[[Any], Config | None] = lambda config: None
    """`(config)`: if a GPU has fused layers for it, a shallow model on which to try them."""
    drafting: Callable[[Any], Drafting | None] = lambda config: None
    streams: Callable[[Any], int] = lambda config: 1
    """`(config)`: how many residual streams a token has."""
    unfoldable: Callable[[Any], str | None] = lambda config: None
    """`(config)`: why projecting the matrices that write to the streams is no ablation, if it is not."""
    objective: Callable[..., tuple[Array, dict[str, Array]]] | None = None
    """`(config, params, batch, key, forms, hooks)`: a loss and statistics, in place of the next token's."""
    untrained: tuple[str, ...] = ()
    """The beginnings of the paths of parameters that no loss reaches."""
    always_trained: tuple[str, ...] = ()
    """Those of small ones that an adapter holds whole."""
    holds_weights: bool = True
    """If not, another runtime has them, and they cannot be saved, quantised or placed."""
    allows_float16: bool = True
    decoding: Literal["tokens", "looped"] = "tokens"
    tempers_first: bool = False
    """Whether temperature comes before top-p and min-p, as in `transformers`."""


FAMILIES: dict[str, Family] = {}


def register(family: Family) -> None:
    FAMILIES[family.name] = family


def family_of(config: object) -> Family:
    for family in FAMILIES.values():
        if type(config) is family.config_type:
            return family
    raise ZooError(f"{config!r} is not the config of a known family ({', '.join(FAMILIES)}).")


def require_weights(config: Config) -> None:
    if not family_of(config).holds_weights:
        raise ZooError(
            "An exported model cannot be sized, saved, converted, quantised, offloaded or put on a mesh. "
            "Use the original checkpoint."
        )


def preset(name: str) -> Config:
    presets = {key: config for family in FAMILIES.values() for key, config in family.presets.items()}
    if name.lower() not in presets:
        raise ZooError(f"No shape is called {name!r}. Choose from: {', '.join(presets)}.")
    return presets[name.lower()]
