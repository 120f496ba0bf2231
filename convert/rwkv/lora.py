"""Merging an RWKV LoRA fine-tune into its base."""

import re
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from zoo.convert.containers import Tensor
from zoo.convert.rwkv.layouts import renamed
from zoo.errors import ZooError

_HALF = re.compile(r"(.*)\.lora_([AB])(\.weight)?")


class Lora(NamedTuple):
    tensors: Mapping[str, Tensor]
    """Pairs, and any whole tensors that were trained with them. The base may hold more pairs."""
    alpha: float


def merged(base: Mapping[str, Tensor], lora: Lora) -> dict[str, Tensor]:
    """Under canonical names, with `W + B A alpha / rank` for each pair."""
    tensors, pairs = renamed(base) | renamed(lora.tensors), dict[str, dict[str, Tensor]]()
    for half in list(filter(None, map(_HALF.fullmatch, tensors))):
        pairs.setdefault(f"{half[1]}.weight", {})[half[2]] = tensors.pop(half[0])
    if not pairs:
        raise ZooError("There are no lora_A and lora_B tensors to merge.")
    for name, pair in pairs.items():
        weight, a, b = tensors.get(name), pair.get("A"), pair.get("B")
        if not (
            weight
            and a
            and b
            and len(a.shape) == 2
            and a.size
            and b.shape[1:] == a.shape[:1]
            and weight.shape == (b.shape[0], a.shape[1])
        ):
            found = ", ".join(f"{x.name} {list(x.shape)}" for x in (weight, a, b) if x)
            raise ZooError(f"The LoRA does not fit the base at {name}: there are {found}.")
        tensors[name] = Tensor.computed(
            weight.name, weight.dtype, weight.shape, partial(_sum, weight, a, b, lora.alpha)
        )
    return tensors


def _sum(weight: Tensor, a: Tensor, b: Tensor, alpha: float) -> np.ndarray:
    total: np.ndarray = (
        b.view().astype(np.float32) @ a.view().astype(np.float32) * (alpha / a.shape[0]) + weight.view()
    )
    return total
