"""A Qwen3's weights as an ALoDLM's, with a new gate."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.models.alodlm.config import ALoDLMConfig
from zoo.models.alodlm.trunk import Gate, Params


def looped_params(config: ALoDLMConfig, dense: Any) -> Params:
    def layers(start: int, end: int) -> Any:
        return jax.tree.map(lambda x: x[start:end], dense.blocks) if start < end else None

    return Params(
        embedding=dense.embedding,
        prelude=layers(0, config.loop_start),
        core=layers(config.loop_start, config.loop_end),
        coda=layers(config.loop_end, config.layers),
        final_norm=dense.final_norm,
        head=dense.head or dense.embedding,
        gate=_new_gate(config),
    )


def _new_gate(config: ALoDLMConfig) -> Gate:
    """It ignores its input, and exits after each pass as often as `gate_init_pi` says."""
    shares = np.array(config.gate_init_pi or [1.0] * config.max_depth)
    later = shares[::-1].cumsum()[::-1][1:]
    depth_bias = np.append(np.log(shares[:-1] / later), 0)
    return Gate(
        jnp.zeros(config.width, jnp.float32), jnp.zeros(1, jnp.float32), jnp.asarray(depth_bias, jnp.float32)
    )
