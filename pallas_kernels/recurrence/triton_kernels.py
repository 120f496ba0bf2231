# mypy: ignore-errors
"""`chunked._low_rank` and its transpose in Triton, in tf32. A program walks one head of one sequence.

Inputs are `[b, t, h, n]`, with `t` a multiple of the chunk. `segments` `[b, t]` counts the resets so far
within each chunk. Capitals are the terms scaled by the decay from the chunk's middle.
"""

import triton
import triton.language as tl

C = tl.constexpr(16)


@triton.jit
def _product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.dot(x, y, input_precision="tf32")


@triton.jit
def _places(chunk: tl.tensor, chunks: tl.tensor, heads: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """Of a chunk's steps, of its vectors, and of this program's matrix among those of one chunk."""
    program, n = tl.program_id(0).to(tl.int64), tl.arange(0, N)
    steps = (program // heads * chunks + chunk) * C + tl.arange(0, C)
    return steps, (steps[:, None] * heads + program % heads) * N + n, (program * N + n[:, None]) * N + n


@triton.jit
def _masks(segments: tl.tensor) -> tl.tuple:
    """The earlier steps that each sees, and with itself; those that see the state, and that it keeps."""
    t = tl.arange(0, C)
    together = segments[:, None] == segments
    first, last = (segments == 0)[:, None], (segments == tl.max(segments))[:, None]
    return together & (t[:, None] > t), together & (t[:, None] >= t), first, last


@triton.jit
def _decays(g: tl.tensor) -> tl.tuple:
    """From the middle to before and to after each step; and over each half of the chunk."""
    early = tl.arange(0, C)[:, None] < C // 2
    middle, rest = tl.sum(tl.where(early, g, 0.0), 0), tl.sum(tl.where(early, 0.0, g), 0)
    total = tl.cumsum(g, 0) - middle
    return tl.exp(total - g), tl.exp(total), tl.exp(middle), tl.exp(rest)


@triton.jit
def _scaled(
    a: tl.tensor, b: tl.tensor, k: tl.tensor, v: tl.tensor, before: tl.tensor, after: tl.tensor
) -> tl.tuple:
    return tl.load(a) * before, tl.load(b) / after, tl.load(k) / after, tl.load(v)


@triton.jit
def _pairs(x: tl.tensor, y: tl.tensor, visible: tl.tensor) -> tl.tensor:
    return tl.where(visible, _product(x, tl.trans(y)), 0.0)


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    apart = tl.arange(0, C)[:, None] ^ tl.arange(0, C)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, lower, 0.0))
    for level in tl.static_range(1, 4):
        inverse += _product(_product(inverse, tl.where(apart >> level == 1, lower, 0.0)), inverse)
    return inverse


@triton.jit
def forward(
    r: tl.tensor, g: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor,
    segments: tl.tensor, state: tl.tensor, out: tl.tensor, final: tl.tensor,
    chunks: tl.constexpr, heads: tl.constexpr, N: tl.constexpr, keeps_states: tl.constexpr,
) -> None:  # fmt: skip
    """`out` takes the outputs, or else the state before each chunk, `[chunks, b, h, n, n]`."""
    matrix = _places(0, chunks, heads, N)[2]
    S = tl.load(state + matrix)
    for chunk in range(chunks):
        steps, at, _ = _places(chunk, chunks, heads, N)
        counts = tl.load(segments + steps)
        earlier, so_far, first, last = _masks(counts)
        before, after, early, late = _decays(tl.load(g + at))
        A, B, K, V = _scaled(a + at, b + at, k + at, v + at, before, after)
        if keeps_states:
            tl.store(out + tl.num_programs(0).to(tl.int64) * chunk * N * N + matrix, S)
        S *= early
        U = _product(
            _inverse(_pairs(A, B, earlier)), _pairs(A, S, first) + _product(_pairs(A, K, earlier), V)
        )
        if not keeps_states:
            R = tl.load(r + at) * after
            y = _pairs(R, S, first) + _product(_pairs(R, B, so_far), U) + _product(_pairs(R, K, so_far), V)
            tl.store(out + at, y)
        added = _product(tl.trans(U), tl.where(last, B, 0.0)) + _product(tl.trans(V), tl.where(last, K, 0.0))
        S = (tl.where(tl.max(counts) == 0, S, 0.0) + added) * late
    tl.store(final + matrix, S)


@triton.jit
def backward(
    r: tl.tensor, g: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor,
    segments: tl.tensor, states: tl.tensor, d_y: tl.tensor, d_final: tl.tensor,
    d_r: tl.tensor, d_g: tl.tensor, d_k: tl.tensor, d_v: tl.tensor, d_a: tl.tensor, d_b: tl.tensor,
    d_state: tl.tensor, chunks: tl.constexpr, heads: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    matrix = _places(0, chunks, heads, N)[2]
    D = tl.load(d_final + matrix)
    for turn in range(chunks):
        chunk = chunks - 1 - turn
        steps, at, _ = _places(chunk, chunks, heads, N)
        counts = tl.load(segments + steps)
        earlier, so_far, first, last = _masks(counts)
        before, after, early, late = _decays(tl.load(g + at))
        A, B, K, V = _scaled(a + at, b + at, k + at, v + at, before, after)
        R, dY = tl.load(r + at) * after, tl.load(d_y + at)
        S = tl.load(states + tl.num_programs(0).to(tl.int64) * chunk * N * N + matrix) * early
        inverse, AK = _inverse(_pairs(A, B, earlier)), _pairs(A, K, earlier)
        U = _product(inverse, _pairs(A, S, first) + _product(AK, V))

        D *= late
        W = _product(tl.trans(inverse), _product(tl.trans(_pairs(R, B, so_far)), dY) + _pairs(B, D, last))
        dV = _product(tl.trans(_pairs(R, K, so_far)), dY) + _product(tl.trans(AK), W) + _pairs(K, D, last)
        tl.store(d_v + at, dV)
        dAB, dAK, dRB, dRK = (
            _pairs(W, U, earlier),
            _pairs(W, V, earlier),
            _pairs(dY, U, so_far),
            _pairs(dY, V, so_far),
        )
        dA = tl.where(first, _product(W, S), 0.0) + _product(dAB, B) + _product(dAK, K)
        dR = tl.where(first, _product(dY, S), 0.0) + _product(dRB, B) + _product(dRK, K)
        dB, dK = tl.where(last, _product(U, D), 0.0), tl.where(last, _product(V, D), 0.0)
        D = tl.where(tl.max(counts) == 0, D, 0.0)
        d_end = tl.sum(D * S, 0) + tl.sum(dB * B + dK * K, 0)
        dB += _product(tl.trans(dAB), A) + _product(tl.trans(dRB), R)
        dK += _product(tl.trans(dAK), A) + _product(tl.trans(dRK), R)
        d_total = dA * A + dR * R - dB * B - dK * K
        tl.store(d_g + at, d_end + tl.sum(d_total, 0) - tl.cumsum(d_total, 0) + d_total - dA * A)
        tl.store(d_a + at, dA * before)
        tl.store(d_r + at, dR * after)
        tl.store(d_b + at, dB / after)
        tl.store(d_k + at, dK / after)
        D += _product(tl.trans(W), tl.where(first, A, 0.0)) + _product(tl.trans(dY), tl.where(first, R, 0.0))
        D *= early
    tl.store(d_state + matrix, D)
