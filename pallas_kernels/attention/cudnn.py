"""Attention through cuDNN, which never stores the scores. It reads the whole store, so it suits prefill."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.attention.plain import within


def suits(queries: Array, keys: Array) -> bool:
    """With a mask, cuDNN takes only even lengths."""
    even = queries.shape[2] % 2 == keys.shape[3] % 2 == 0
    return even and keys.dtype.itemsize == 2 and keys.shape[-1] in (64, 128)


def attend_cudnn(
    queries: Array, keys: Array, values: Array, store: Array, first: Array, last: Array
) -> Array:
    """`attend_reference`. A query that sees nothing is shown everything, so that it stays finite."""
    visible, blind = within(keys.shape[3], first, last), (last < first)[:, None, :, None]
    q, k, v = (x.swapaxes(1, 2) for x in (queries.astype(keys.dtype), keys[store], values[store]))
    y = jax.nn.dot_product_attention(q, k, v, mask=visible | blind, scale=1.0, implementation="cudnn")
    return jnp.where(blind, 0, y.swapaxes(1, 2).astype(jnp.float32))
