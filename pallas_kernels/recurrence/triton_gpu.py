"""The chunked recurrence and its gradient through `jax-triton`, for terms with `a` and `b`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
from jaxtyping import Array

from pallas_kernels.recurrence import triton_kernels
from pallas_kernels.recurrence.chunked import CHUNK, wkv_chunked
from pallas_kernels.recurrence.reference import Terms
from pallas_kernels.rules import standing_in


@jax.custom_vjp
def wkv_triton(terms: Terms, state: Array, resets: Array | None) -> tuple[Array, Array]:
    """`wkv_chunked`. Its gradient keeps only the inputs, and runs the states again."""
    return standing_in(_forward, wkv_chunked)(terms, state, resets)


def _forward(terms: Terms, state: Array, resets: Array | None) -> tuple[Array, Array]:
    given = _in_chunks(terms, resets)
    y, state = _run(triton_kernels.forward, (*given, state), (given[0], state), keeps_states=False)
    return y[:, : terms.r.shape[1]], state


def _backward(inputs: tuple[Terms, Array, Array | None], cotangents: tuple[Array, Array]) -> Any:
    (terms, state, resets), (d_y, d_final) = inputs, cotangents
    given = _in_chunks(terms, resets)
    each = jax.ShapeDtypeStruct((given[0].shape[1] // CHUNK, *state.shape), state.dtype)
    states, _ = _run(triton_kernels.forward, (*given, state), (each, state), keeps_states=True)
    *d_terms, d_state = _run(
        triton_kernels.backward, (*given, states, _padded(d_y), d_final), (*given[:6], state)
    )
    return Terms(*(x[:, : d_y.shape[1]] for x in d_terms)), d_state


def _plain_backward(inputs: tuple[Terms, Array, Array | None], cotangents: tuple[Array, Array]) -> Any:
    return jax.vjp(partial(wkv_chunked, resets=inputs[2]), *inputs[:2])[1](cotangents)


wkv_triton.defvjp(
    lambda *inputs: (wkv_triton(*inputs), inputs),
    lambda inputs, cotangents: (*standing_in(_backward, _plain_backward)(inputs, cotangents), None),
)


def _padded(x: Any) -> Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % CHUNK), *[(0, 0)] * (x.ndim - 2)])


def _in_chunks(terms: Terms, resets: Array | None) -> list[Array]:
    if terms.a is None or terms.r.shape[-1] not in (64, 128):
        raise ValueError("The Triton kernels serve terms with a and b, in heads of size 64 and 128.")
    starts = _padded(jnp.zeros(terms.r.shape[:2], bool) if resets is None else resets)
    return [*map(_padded, terms), starts.reshape(-1, CHUNK).cumsum(1, dtype=jnp.int32)]


def _run(kernel: Any, inputs: tuple[Array, ...], outputs: tuple[Any, ...], **static: Any) -> Any:
    batch, length, heads, size = inputs[0].shape
    return jax_triton.triton_call(
        *inputs,
        kernel=kernel,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
        grid=(batch * heads,),
        num_warps=size // 16,
        num_stages=2 if size == 64 else 1,
        chunks=length // CHUNK,
        heads=heads,
        N=size,
        **static,
    )
