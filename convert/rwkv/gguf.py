"""llama.cpp's files of RWKV-6 and RWKV-7, under BlinkDL's names. Blocks are widened as they are read."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from zoo.convert.containers import Tensor
from zoo.errors import ZooError, explained

_OUTSIDE = {"token_embd": "emb", "token_embd_norm": "blocks.0.ln0", "output_norm": "ln_out", "output": "head"}
_MODULES = {
    "attn_norm": "ln1",
    "attn_norm_2": "ln2",
    "time_mix_ln": "att.ln_x",
    **{f"time_mix_{name}": f"att.{name}" for name in ("receptance", "key", "value", "gate", "output")},
    **{f"channel_mix_{name}": f"ffn.{name}" for name in ("receptance", "key", "value")},
}
_V7 = [*(c + n for c in "wav" for n in "012"), "g1", "g2", "k_k", "k_a", "r_k"]
_BARE = {
    "rwkv7": {"channel_mix_lerp_k": "ffn.x_k", **{f"time_mix_{name}": f"att.{name}" for name in _V7}},
    "rwkv6": {
        **{f"channel_mix_lerp_{c}": f"ffn.time_maa_{c}" for c in "kr"},
        **{f"time_mix_lerp_{c}": f"att.time_maa_{c}" for c in "xwkvrg"},
        **{f"time_mix_{name}": f"att.time_maa_{name}" for name in ("w1", "w2")},
        **{f"time_mix_{name}": f"att.time_{name}" for name in ("decay", "decay_w1", "decay_w2")},
        "time_mix_first": "att.time_faaaa",
    },
}
_FUSED = {"rwkv7": ("att.x_", "rwkvag"), "rwkv6": ("att.time_maa_", "wkvrg")}
_DTYPES = {"F32": np.float32, "F16": np.float16}


def read_gguf(path: Path, label: str) -> dict[str, Tensor]:
    import gguf

    with explained(f"{label} is a truncated or damaged GGUF file", Exception):
        reader = gguf.GGUFReader(path)
        fields = {name: field for name, field in reader.fields.items() if not name.startswith("tokenizer.")}
        entries = {name: field.contents() for name, field in fields.items()}
    if (kind := entries.get("general.architecture")) not in _BARE:
        raise ZooError(f"{label} is a GGUF file of the architecture {kind!r}. Only rwkv6 and rwkv7 are read.")
    period, tensors = entries.get(f"{kind}.rescale_every_n_layers", 0), dict[str, Tensor]()
    for stored in reader.tensors:
        layer, stem, suffix = re.fullmatch(
            r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)", stored.name, re.S
        ).groups()  # type: ignore[union-attr]
        # llama.cpp halves the stream every few layers, and these are stored to match.
        halved = period and layer and stem in ("time_mix_output", "channel_mix_value")
        factor = 2.0 ** (int(layer) // period) if halved else 1.0
        shape = tuple(map(int, reversed(stored.shape)))
        dtype = np.dtype(_DTYPES.get(stored.tensor_type.name, ml_dtypes.bfloat16))
        tensor = Tensor.computed(stored.name, dtype, shape, partial(_widened, stored, factor))
        if stem == "time_mix_lerp_fused":
            prefix, letters = _FUSED[kind]
            tensors |= {
                f"blocks.{layer}.{prefix}{c}": tensor.row(i)
                for i, c in zip(range(shape[0]), letters, strict=False)
            }
        elif layer and (name := _BARE[kind].get(stem)):
            size = entries.get(f"{kind}.wkv.head_size") or 64
            if name == "att.r_k":
                tensor = Tensor.computed(stored.name, dtype, (tensor.size // size, size), tensor.compute)
            tensors[f"blocks.{layer}.{name}"] = tensor.transposed() if name[-1] in "12" else tensor
        else:
            known = f"blocks.{layer}.{_MODULES.get(stem, stem)}" if layer else _OUTSIDE.get(stem, stem)
            tensors[known + suffix] = tensor
    return tensors


def _widened(stored: Any, factor: float) -> np.ndarray:
    import gguf

    with explained(f"Cannot read {stored.name}, of the type {stored.tensor_type.name}", NotImplementedError):
        values: np.ndarray = gguf.dequantize(stored.data, stored.tensor_type)
    return values * factor if factor != 1 else values
