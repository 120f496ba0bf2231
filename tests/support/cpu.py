"""For testing the CPU kernels."""

import ctypes
import mmap

import jax
import numpy as np
import pytest

from pallas_kernels.cpu import cpu_features

needs_cpu_kernels = pytest.mark.skipif(
    "avx512bf16" not in cpu_features() or jax.default_backend() != "cpu",
    reason="needs a CPU with AVX-512 BF16",
)
needs_avx2 = pytest.mark.skipif(
    not {"avx2", "fma"} <= cpu_features() or jax.default_backend() != "cpu", reason="needs AVX2"
)


def before_a_guard_page(array):
    """A copy that ends where unreadable memory begins."""
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    placed = jax.device_put(copy, may_alias=True)
    assert placed.unsafe_buffer_pointer() == copy.ctypes.data
    return placed
