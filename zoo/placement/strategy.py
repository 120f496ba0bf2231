"""RWKV's strategy strings, such as `"cuda fp16i8 *10 -> cpu fp32"`."""

import re
import warnings
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Self

import jax

from zoo.errors import ZooError
from zoo.placement.devices import is_host, parse_device
from zoo.placement.layout import Layout
from zoo.weights.sharding import MODEL

_STAGE = re.compile(r"\s*([a-z]+(?::\d{1,4})?)\s+(fp32|fp16|bf16)(i8)?(?:\s*\*\s*(\d{1,6})\s*(\+)?)?\s*")


class Stage(NamedTuple):
    device: jax.Device
    dtype: str
    quantize: str | None
    layers: int | None
    streams: bool


@dataclass(frozen=True)
class Strategy:
    stages: tuple[Stage, ...]

    @classmethod
    def of(cls, text: str) -> Self:
        found = [_STAGE.fullmatch(stage) for stage in str(text).lower().split("->")]
        if not all(found):
            raise ZooError(
                f"The strategy {text!r} is malformed. Each stage is a device and fp32, fp16 or bf16, perhaps "
                "with i8 and then *N or *N+, and -> joins stages: 'cuda fp16i8 *10 -> cpu fp32'."
            )
        strategy = cls(tuple(map(_stage, filter(None, found))))
        if len({stage[1:3] for stage in strategy.stages}) > 1:
            lead = strategy.lead.dtype + "i8" * bool(strategy.lead.quantize)
            warnings.warn(f"A model has one precision, so all its layers take {lead}.", stacklevel=4)
        return strategy

    @property
    def lead(self) -> Stage:
        """The first stage on an accelerator, if there is one. It sets the precision."""
        return min(self.stages, key=lambda stage: is_host(stage.device))

    def layout(self, layers: int) -> Layout:
        """The accelerators share every layer. Those that the CPU was given stream from the host."""
        devices = [
            stage.device for stage in self.stages if is_host(stage.device) == is_host(self.lead.device)
        ]
        devices = list(dict.fromkeys(devices))
        kept = sum(
            n
            for n, stage in zip(self._counts(layers + 1), self.stages, strict=True)
            if stage.device in devices
        )
        share = min(Fraction(kept, layers), Fraction(1))
        if len(devices) == 1:
            return Layout(devices[0], None, share, share)
        return Layout(None, jax.sharding.Mesh(devices, (MODEL,)), share, share)

    def _counts(self, slots: int) -> list[int]:
        """The head has a slot too. Stages without a count share what is left, unless that streams."""
        counts = []
        for stage in self.stages:
            counts.append(min(stage.layers or 0, slots))
            slots -= counts[-1]
        if not any(stage.streams for stage in self.stages):
            takers = [i for i, stage in enumerate(self.stages) if stage.layers is None] or [-1]
            for turn, i in enumerate(takers):
                counts[i] += (slots + turn) // len(takers)
        return counts


def _stage(parts: re.Match[str]) -> Stage:
    name, dtype, int8, layers, streams = parts.groups()
    return Stage(parse_device(name), dtype, int8 and "int8", layers and int(layers), bool(streams))  # type: ignore[arg-type]
