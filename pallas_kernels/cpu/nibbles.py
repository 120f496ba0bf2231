"""The inner step of the int4 product in AVX2: eight groups of one output, with a group to a lane."""

from typing import Any

from llvmlite import ir
from numba import types

from pallas_kernels.cpu.intrinsics import LANES, call_named, operation, pointer, shuffle, vector, word

GROUPS, WORDS = 8, 4
STEP_BYTES = 10 * 32
"""Of one row's inputs: int8 for each half of each word, int16 sums to start from, and float32 scales."""

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_BYTES, _HALVES, _WORDS = (ir.VectorType(kind, 256 // kind.width) for kind in (_I8, _I16, _I32))
_FLOATS = ir.VectorType(ir.FloatType(), GROUPS)


def _load(b: Any, address: Any, kind: Any, offset: int = 0) -> Any:
    return b.load(pointer(b, b.add(address, _I64(offset)), kind), align=1)


def adding_groups(rows: int) -> Any:
    """An operation that adds to `totals`, which have eight lanes for each row."""

    @operation(vector, vector, word, word, word, word, word)
    def add(b: Any, totals: Any, words: Any, word_stride: Any, scales: Any, x: Any, row_stride: Any) -> Any:
        packed = [_load(b, b.add(words, b.mul(word_stride, _I64(i))), _WORDS) for i in range(WORDS)]
        codes = [
            b.bitcast(b.and_(b.lshr(w, _WORDS(shift)), _WORDS(0x0F0F0F0F)), _BYTES)
            for w in packed
            for shift in (0, 4)
        ]
        scale = b.bitcast(
            b.shl(b.zext(_load(b, scales, ir.VectorType(_I16, GROUPS)), _WORDS), _WORDS(16)), _FLOATS
        )
        sums = [shuffle(b, totals, totals, range(at, at + GROUPS)) for at in range(0, LANES, GROUPS)]
        for row in range(rows):
            at = b.add(x, b.mul(row_stride, _I64(row)))
            halves = _load(b, at, _HALVES, 32 * len(codes))  # 16 products of at most 8 * 127 fit in each.
            for i, code in enumerate(codes):
                halves = b.add(
                    halves,
                    call_named(b, "llvm.x86.avx2.pmadd.ub.sw", _HALVES, code, _load(b, at, _BYTES, 32 * i)),
                )
            whole = b.sitofp(call_named(b, "llvm.x86.avx2.pmadd.wd", _WORDS, halves, _HALVES(1)), _FLOATS)
            factor = b.fmul(scale, _load(b, at, _FLOATS, STEP_BYTES - 32))
            sums[row] = call_named(b, "llvm.fmuladd.v8f32", _FLOATS, whole, factor, sums[row])
        while len(sums) > 1:
            sums = [
                shuffle(b, x, y, range(2 * x.type.count)) for x, y in zip(sums[::2], sums[1::2], strict=True)
            ]
        return sums[0]

    return add


def storing_sums(rows: int) -> Any:
    """An operation that stores each row's sum of `totals`."""

    @operation(types.void, word, word, vector)
    def store(b: Any, out: Any, row_stride: Any, totals: Any) -> None:
        for size in (8, 4, 2):
            lower = [start + i for start in range(0, rows * size, size) for i in range(size // 2)]
            totals = b.fadd(
                *(shuffle(b, totals, totals, [i + half for i in lower]) for half in (0, size // 2))
            )
        for row in range(rows):
            at = b.add(out, b.mul(row_stride, _I64(row)))
            b.store(b.extract_element(totals, _I32(row)), pointer(b, at, ir.FloatType()))

    return store
