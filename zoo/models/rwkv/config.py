"""An RWKV model's version and sizes."""

from dataclasses import dataclass

from zoo.errors import ZooError

VERSIONS = ("4", "5.0", "5.1", "5.2", "6", "7")
_RANKS = {"6": ("mix_rank", "decay_rank"), "7": ("decay_rank", "rate_rank", "value_rank", "gate_rank")}


@dataclass(frozen=True)
class RWKVConfig:
    """Loading reads all of this from the tensors. Sizes that a version lacks are 0."""

    version: str
    vocab_size: int
    layers: int
    width: int
    ffn_width: int
    heads: int = 0
    mix_rank: int = 0
    decay_rank: int = 0
    rate_rank: int = 0
    value_rank: int = 0
    gate_rank: int = 0
    log_bonus: bool = False
    """Some v5 checkpoints store the logarithm of the current token's bonus."""
    tuned_state: bool = False
    """Whether the checkpoint brings its own initial state."""

    def __post_init__(self) -> None:
        if self.version not in VERSIONS:
            raise ZooError(f"The RWKV version must be one of {VERSIONS}, not {self.version!r}.")
        heads = () if self.version == "4" else ("heads",)
        for name in ("vocab_size", "layers", "width", "ffn_width", *heads, *_RANKS.get(self.version, ())):
            size = getattr(self, name)
            if not isinstance(size, int) or size < 1:
                raise ZooError(f"RWKV-{self.version} needs a positive whole {name}, not {size!r}.")
        if heads and self.width % self.heads:
            raise ZooError(f"A width of {self.width} does not divide into {self.heads} heads.")

    @property
    def name(self) -> str:
        return f"RWKV-{self.version}"

    @property
    def context(self) -> None:
        return None

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """Of one layer's matrices, from v5 on: heads, values, keys."""
        return self.heads, self.head_size, self.head_size


def _v4(layers: int, width: int) -> RWKVConfig:
    return RWKVConfig("4", 50277, layers, width, 4 * width)


def _v5(layers: int, width: int) -> RWKVConfig:
    return RWKVConfig("5.2", 65536, layers, width, 7 * width // 2, width // 64)


def _v6(layers: int, width: int, mix: int, decay: int) -> RWKVConfig:
    return RWKVConfig("6", 65536, layers, width, 7 * width // 2, width // 64, mix, decay)


def _v7(layers: int, width: int, decay: int, rate: int, value: int, gate: int) -> RWKVConfig:
    return RWKVConfig("7", 65536, layers, width, 4 * width, width // 64, 0, decay, rate, value, gate)


PRESETS = {
    "rwkv4-169m": _v4(12, 768),
    "rwkv4-430m": _v4(24, 1024),
    "rwkv4-1.5b": _v4(24, 2048),
    "rwkv4-3b": _v4(32, 2560),
    "rwkv4-7b": _v4(32, 4096),
    "rwkv4-14b": _v4(40, 5120),
    "rwkv5-0.4b": _v5(24, 1024),
    "rwkv5-1.5b": _v5(24, 2048),
    "rwkv6-1.6b": _v6(24, 2048, 32, 64),
    "rwkv6-3b": _v6(32, 2560, 32, 64),
    "rwkv6-7b": _v6(32, 4096, 64, 128),
    "rwkv7-tiny": RWKVConfig("7", 256, 2, 128, 512, 2, 0, 32, 32, 32, 64),
    "rwkv7-0.1b": _v7(12, 768, 64, 64, 32, 128),
    "rwkv7-0.4b": _v7(24, 1024, 64, 64, 32, 128),
    "rwkv7-1.5b": _v7(24, 2048, 96, 96, 64, 256),
    "rwkv7-2.9b": _v7(32, 2560, 96, 96, 64, 320),
    "rwkv7-7.2b": _v7(32, 4096, 128, 128, 96, 480),
    "rwkv7-13.3b": _v7(61, 4096, 192, 192, 128, 384),
}
