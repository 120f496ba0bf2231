"""Machine operations for Numba kernels: vectors of 64 floats, raw memory, and atomics.

Addresses are integers, so a kernel needs no array objects and no Numba runtime.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

LANES = 64
"""Four AVX-512 registers."""

_F32 = ir.FloatType()
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_VECTOR, _WORDS, _REGISTER = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES), ir.VectorType(_F32, 16)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


vector, word = _VectorType("vector"), types.int64


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *arguments)` callable from Numba, with these types."""

    def decorate(emit: Callable[..., Any]) -> Any:
        typing = type("Typing", (ConcreteTemplate,), {"key": emit, "cases": [result(*parameters)]})
        infer_global(emit, types.Function(typing))
        lower_builtin(emit, *parameters)(lambda context, b, _, arguments: emit(b, *arguments))
        return emit

    return decorate


def call_named(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [x.type for x in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


def pointer(b: Any, address: Any, kind: Any) -> Any:
    return b.inttoptr(address, kind.as_pointer())


def shuffle(b: Any, x: Any, y: Any, lanes: Sequence[int]) -> Any:
    return b.shuffle_vector(x, y, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _repeat(b: Any, x: Any) -> Any:
    one = b.insert_element(ir.VectorType(x.type, 1)(None), x, _I32(0))
    return shuffle(b, one, one, [0] * LANES)


def _first(b: Any, count: Any) -> Any:
    return b.icmp_signed(
        "<", ir.VectorType(_I32, LANES)(list(range(LANES))), _repeat(b, b.trunc(count, _I32))
    )


@operation(vector)
def zeros(b: Any) -> Any:
    return _VECTOR(None)


@operation(vector)
def no_score(b: Any) -> Any:
    """Finite, and below any real score."""
    return _VECTOR(-1e30)


@operation(vector, word)
def load(b: Any, address: Any) -> Any:
    return b.load(pointer(b, address, _VECTOR), align=1)


@operation(vector, word, word)
def load_first(b: Any, address: Any, count: Any) -> Any:
    """`count` lanes, and zeros. Memory beyond them is not touched."""
    at = pointer(b, address, _VECTOR)
    return call_named(b, "llvm.masked.load.v64f32.p0", _VECTOR, at, _I32(1), _first(b, count), _VECTOR(None))


@operation(vector, word)
def splat(b: Any, address: Any) -> Any:
    """The 32 bits at `address`, in every lane."""
    return _repeat(b, b.load(pointer(b, address, _F32), align=1))


def _joined(b: Any, registers: Sequence[Any]) -> Any:
    low, high = (shuffle(b, registers[i], registers[i + 1], range(32)) for i in (0, 2))
    return shuffle(b, low, high, range(LANES))


def _load_lines(b: Any, address: Any, stride: Any, last: Any, count: int) -> list[Any]:
    offsets = (b.mul(call_named(b, "llvm.smin.i64", _I64, _I64(i), last), stride) for i in range(count))
    return [b.load(pointer(b, b.add(address, offset), _REGISTER), align=1) for offset in offsets]


@operation(vector, word, word, word)
def load_quarters(b: Any, address: Any, stride: Any, last: Any) -> Any:
    """16 lanes from each of four rows. Rows after `last` repeat that row."""
    return _joined(b, _load_lines(b, address, stride, last, 4))


@operation(vector, word)
def splat_quarter(b: Any, address: Any) -> Any:
    """The 16 lanes at `address`, four times."""
    return _joined(b, [b.load(pointer(b, address, _REGISTER), align=1)] * 4)


@operation(vector, vector)
def sum_quarters(b: Any, x: Any) -> Any:
    """The sums of each 16 lanes, in the first four. The other lanes mean nothing."""
    for size in (16, 8, 4, 2):
        lower = [start + i for start in range(0, 4 * size, size) for i in range(size // 2)]
        x = b.fadd(shuffle(b, x, x, lower), shuffle(b, x, x, [i + size // 2 for i in lower]))
    return shuffle(b, x, x, list(range(4)) * 16)


def _load_halves(b: Any, address: Any) -> Any:
    return b.load(pointer(b, address, ir.VectorType(_I16, LANES)), align=1)


def _widen(b: Any, halves: Any) -> Any:
    return b.bitcast(b.shl(b.zext(halves, _WORDS), _WORDS(16)), _VECTOR)


@operation(vector, word)
def load_bfloat16(b: Any, address: Any) -> Any:
    return _widen(b, _load_halves(b, address))


@operation(vector, word)
def load_float16(b: Any, address: Any) -> Any:
    return b.fpext(b.load(pointer(b, address, ir.VectorType(ir.HalfType(), LANES)), align=1), _VECTOR)


@operation(types.void, word, vector)
def store_bfloat16(b: Any, address: Any, x: Any) -> None:
    rounded = b.lshr(b.add(b.bitcast(x, _WORDS), _WORDS(0x8000)), _WORDS(16))
    b.store(
        b.trunc(rounded, ir.VectorType(_I16, LANES)), pointer(b, address, ir.VectorType(_I16, LANES)), align=1
    )


@operation(vector, word, word)
def load_pairs(b: Any, low: Any, high: Any) -> Any:
    """Two runs of bfloat16 numbers, with one of each in every lane."""
    zipped = [i // 2 + i % 2 * LANES for i in range(2 * LANES)]
    return b.bitcast(shuffle(b, _load_halves(b, low), _load_halves(b, high), zipped), _VECTOR)


@operation(types.void, word, vector)
def store(b: Any, address: Any, x: Any) -> None:
    b.store(x, pointer(b, address, _VECTOR), align=1)


@operation(types.void, word, vector, word)
def store_first(b: Any, address: Any, x: Any, count: Any) -> None:
    call_named(
        b,
        "llvm.masked.store.v64f32.p0",
        ir.VoidType(),
        x,
        pointer(b, address, _VECTOR),
        _I32(1),
        _first(b, count),
    )


def _reduce(b: Any, combine: Callable[[Any, Any], Any], x: Any) -> Any:
    while (half := x.type.count // 2) > 0:
        x = combine(shuffle(b, x, x, range(half)), shuffle(b, x, x, range(half, 2 * half)))
    return b.extract_element(x, _I32(0))


@operation(types.void, word, vector)
def store_sum(b: Any, address: Any, x: Any) -> None:
    """Store one float: the sum of the lanes."""
    b.store(_reduce(b, b.fadd, x), pointer(b, address, _F32))


@operation(vector, vector, vector)
def divide_by_sum(b: Any, x: Any, y: Any) -> Any:
    return b.fmul(x, _repeat(b, b.fdiv(_F32(1), _reduce(b, b.fadd, y))))


@operation(vector, vector, vector)
def greatest(b: Any, x: Any, y: Any) -> Any:
    """The greatest lane of either, in every lane."""

    def larger(x: Any, y: Any) -> Any:
        return b.select(b.fcmp_ordered(">", x, y), x, y)

    return _repeat(b, _reduce(b, larger, larger(x, y)))


@operation(vector, vector, word, word)
def only_lanes(b: Any, x: Any, start: Any, stop: Any) -> Any:
    """`x` from `start` up to `stop`, and minus infinity elsewhere."""
    return b.select(b.and_(b.not_(_first(b, start)), _first(b, stop)), x, _VECTOR(-math.inf))


@operation(vector, vector, vector)
def exp_of_gap(b: Any, x: Any, top: Any) -> Any:
    """`exp(x - top)` for `x <= top`, to 5 digits: a power of two times a series for the rest."""
    gap, shifter = b.fsub(x, top), _VECTOR(1.5 * 2**23)  # Adding it rounds to a whole number.
    shifted = b.fadd(b.fmul(gap, _VECTOR(1 / math.log(2))), shifter)
    rest = call_named(b, "llvm.fmuladd.v64f32", _VECTOR, b.fsub(shifted, shifter), _VECTOR(-math.log(2)), gap)
    series = _VECTOR(1 / math.factorial(5))
    for n in reversed(range(5)):
        series = call_named(b, "llvm.fmuladd.v64f32", _VECTOR, series, rest, _VECTOR(1 / math.factorial(n)))
    power = b.bitcast(b.shl(b.add(b.bitcast(shifted, _WORDS), _WORDS(127)), _WORDS(23)), _VECTOR)
    return b.select(b.fcmp_ordered("<", gap, _VECTOR(-80.0)), _VECTOR(None), b.fmul(series, power))


@operation(vector, vector, vector)
def add(b: Any, x: Any, y: Any) -> Any:
    return b.fadd(x, y)


@operation(vector, vector, vector)
def multiply(b: Any, x: Any, y: Any) -> Any:
    return b.fmul(x, y)


@operation(vector, vector, vector, vector)
def add_product(b: Any, total: Any, x: Any, y: Any) -> Any:
    return call_named(b, "llvm.fmuladd.v64f32", _VECTOR, x, y, total)


@operation(vector, vector, vector, vector)
def add_pair_products(b: Any, total: Any, x: Any, y: Any) -> Any:
    """Each lane of `x` and `y` is two bfloat16 numbers; add both their products to `total`."""
    sums = []
    for at in range(0, LANES, 16):
        partial, *factors = (shuffle(b, z, z, range(at, at + 16)) for z in (total, x, y))
        pairs = (b.bitcast(z, ir.VectorType(_I32, 16)) for z in factors)
        sums.append(call_named(b, "llvm.x86.avx512bf16.dpbf16ps.512", _REGISTER, partial, *pairs))
    return _joined(b, sums)


@operation(types.void, word, word, word, word)
def transpose(b: Any, source: Any, stride: Any, last: Any, target: Any) -> None:
    """Turn 16 x 16 lanes into rows a vector apart. Source rows after `last` repeat that row."""
    rows = _load_lines(b, source, stride, last, 16)
    zipped = [[start + i // 2 + i % 2 * 16 for i in range(16)] for start in (0, 8)]
    for _ in range(4):
        rows = [shuffle(b, rows[i], rows[i + 8], lanes) for i in range(8) for lanes in zipped]
    for i, row in enumerate(rows):
        b.store(row, pointer(b, b.add(target, _I64(4 * LANES * i)), _REGISTER), align=1)


@operation(types.void, word)
def prefetch(b: Any, address: Any) -> None:
    """Start fetching a cache line. Any address is safe."""
    call_named(b, "llvm.prefetch.p0", ir.VoidType(), pointer(b, address, _I32), _I32(0), _I32(3), _I32(1))


@operation(types.void)
def configure_tiles(b: Any) -> None:
    """Make AMX's eight tiles 16 rows of 64 bytes. Other code on this thread may have reshaped them."""
    settings = ir.ArrayType(_I8, 64)([1] + [0] * 15 + [64, 0] * 8 + [0] * 16 + [16] * 8 + [0] * 8)
    stored = cgutils.global_constant(b.module, b.module.get_unique_name("tile_shapes"), settings)
    call_named(b, "llvm.x86.ldtilecfg", ir.VoidType(), b.bitcast(stored, _I8.as_pointer()))


@operation(types.void)
def clear_tiles(b: Any) -> None:
    """Tiles 0 to 3 hold the sums of 16 rows, a vector wide."""
    for i in range(4):
        call_named(b, "llvm.x86.tilezero", ir.VoidType(), _I8(i))


@operation(types.void, word, word, word, word)
def add_tile_products(b: Any, x: Any, stride: Any, vectors: Any, lanes: Any) -> None:
    """Add the product of 16 rows of 16 pairs with 16 vectors of pairs, in at least the first `lanes`."""
    call_named(b, "llvm.x86.tileloaddt164", ir.VoidType(), _I8(4), pointer(b, x, _I8), stride)
    for i in range(4):
        with b.if_then(b.icmp_signed(">", lanes, _I64(16 * i))):
            quarter, tile = pointer(b, b.add(vectors, _I64(64 * i)), _I8), _I8(5 + i % 3)
            call_named(b, "llvm.x86.tileloadd64", ir.VoidType(), tile, quarter, _I64(4 * LANES))
            call_named(b, "llvm.x86.tdpbf16ps", ir.VoidType(), _I8(i), _I8(4), tile)


@operation(types.void, word)
def store_tiles(b: Any, vectors: Any) -> None:
    for i in range(4):
        quarter = pointer(b, b.add(vectors, _I64(64 * i)), _I8)
        call_named(b, "llvm.x86.tilestored64", ir.VoidType(), _I8(i), quarter, _I64(4 * LANES))


def scratch(vectors: int) -> Any:
    """An operation that gives the address of room for `vectors` on the stack."""

    @operation(word)
    def allocate(b: Any) -> Any:
        with b.goto_entry_block():  # Numba's own `alloca_once` would fill it with zeros on every call.
            room = b.alloca(ir.ArrayType(_VECTOR, vectors))
        return b.ptrtoint(room, _I64)

    return allocate


@operation(word, word, word)
def read(b: Any, address: Any, index: Any) -> Any:
    """The 64-bit word `index` of the structure at `address`."""
    return b.load_atomic(b.gep(pointer(b, address, _I64), [index]), "acquire", 8)


@operation(word, word)
def read_int16(b: Any, address: Any) -> Any:
    return b.sext(b.load(pointer(b, address, _I16)), _I64)


@operation(word, word)
def read_int32(b: Any, address: Any) -> Any:
    return b.sext(b.load(pointer(b, address, _I32)), _I64)


@operation(types.void, word, word, word)
def write(b: Any, address: Any, index: Any, value: Any) -> None:
    b.store(value, b.gep(pointer(b, address, _I64), [index]))


@operation(word, word, word, word)
def fetch_add(b: Any, address: Any, index: Any, amount: Any) -> Any:
    return b.atomic_rmw("add", b.gep(pointer(b, address, _I64), [index]), amount, "acq_rel")


@operation(word, word, word, word)
def call(b: Any, function: Any, first: Any, second: Any) -> Any:
    """Call a C function of up to two integer or pointer arguments."""
    return b.call(pointer(b, function, ir.FunctionType(_I64, [_I64, _I64])), [first, second])


def address_of(symbol: str) -> Any:
    """An operation that gives a symbol's address. It is linked on loading, so callers can be cached."""

    @operation(word)
    def address(b: Any) -> Any:
        return b.ptrtoint(cgutils.get_or_insert_function(b.module, ir.FunctionType(_I64, []), symbol), _I64)

    return address
