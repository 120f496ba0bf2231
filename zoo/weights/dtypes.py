"""The dtypes that matrices can have."""

from contextlib import suppress

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zoo.errors import ZooError

DTYPES = tuple(np.dtype(kind) for kind in (jnp.float32, jnp.bfloat16, jnp.float16))
FP8 = np.dtype(jnp.float8_e4m3fn)
_SHORT_NAMES = dict(zip(("fp32", "bf16", "fp16"), DTYPES, strict=True))


def parse_dtype(dtype: DTypeLike) -> np.dtype:
    """One of `DTYPES`, from its name, its short name or its type."""
    with suppress(TypeError, ValueError):
        parsed = np.dtype(_SHORT_NAMES.get(str(dtype), dtype))
        if parsed in DTYPES:
            return parsed
    hint = " For that, use quantize." if str(dtype) in ("int8", "int4") else ""
    raise ZooError(f"dtype must be 'auto', 'float32', 'bfloat16' or 'float16', not {dtype!r}.{hint}")
