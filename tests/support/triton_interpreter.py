"""Runs `jax_triton.triton_call` in Triton's interpreter, on NumPy's memory. Import it before Triton."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import jax
import jax_triton
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def pointer(array):
    kind = tl.pointer_type({"float32": tl.float32, "int32": tl.int32}[array.dtype.name])
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


def triton_call(*inputs, kernel, out_type, grid, **options):
    def run(*inputs):
        inputs, outputs = (
            [np.array(x, order="C") for x in inputs],
            [np.full(x.shape, np.nan, x.dtype) for x in out_type],
        )
        with np.errstate(over="ignore", invalid="ignore"):  # In pairs that are masked.
            kernel[grid](*map(pointer, inputs + outputs), **options)
        return outputs

    return jax.pure_callback(run, out_type, *inputs)


jax_triton.triton_call = triton_call
