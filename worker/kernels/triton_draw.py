"""Draws a token from each row of logits in one Triton kernel, as `model/sampler.py` does in some fifty operations.

A token's gap is how far its logit lies below the row's peak, over the temperature. Top-k and top-p both keep the
smallest gaps, so each is a cut: a bound on the gap, and how many tokens of exactly that gap stay, in the order of their
ids. The bound is found by a search over the gap's bits, which order as the gaps do. Nothing is sorted or stored.
"""

import triton
import triton.language as tl

_INFINITE_GAP = tl.constexpr(0x7F800000)
_PIVOTS = tl.constexpr(8)  # tried in each pass over the row


@triton.jit
def draw(logits, integers, reals, tokens, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """One program per row. `integers` has its stream and top-k; `reals` its temperature, widest gap and top-p."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    temperature = tl.load(reals + 3 * row)
    peak, token = _likeliest(logits, VOCAB, TILE)
    if tl.abs(peak) == float("inf"):
        token = token * 0 - 1
    elif temperature > 0:
        widest = tl.load(reals + 3 * row + 1)
        top_k = tl.load(integers + 2 * row + 1)
        top_p = tl.load(reals + 3 * row + 2)
        bound = token * 0 + _INFINITE_GAP
        ties = temperature * 0
        if top_k < VOCAB:
            bound, ties = _cut(logits, peak, temperature, widest, top_k.to(tl.float32), VOCAB, TILE, False)
        if top_p < 1:
            below = tl.zeros([_PIVOTS], tl.int32) + (bound - 1)
            mass = tl.max(_weigh(logits, peak, temperature, widest, below, VOCAB, TILE, True)) + ties * _odds(bound)
            p_bound, p_ties = _cut(logits, peak, temperature, widest, top_p * mass, VOCAB, TILE, True)
            ties = tl.where(p_bound < bound, p_ties, tl.where(p_bound == bound, tl.minimum(p_ties, ties), ties))
            bound = tl.minimum(p_bound, bound)
        stream = tl.load(integers + 2 * row).to(tl.uint64, bitcast=True)
        token = _race(logits, peak, temperature, widest, bound, ties, stream, VOCAB, TILE)
    tl.store(tokens + row, token.to(tl.int64))


@triton.jit
def _likeliest(logits, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """A NaN counts as infinite."""
    peaks = tl.full([TILE], float("-inf"), tl.float32)
    winners = tl.zeros([TILE], tl.int32)
    for first in range(0, VOCAB, TILE):
        ids = first + tl.arange(0, TILE)
        values = tl.load(logits + ids, mask=ids < VOCAB, other=float("-inf"))
        values = tl.where(values != values, float("inf"), values)
        winners = tl.where(values > peaks, ids, winners)
        peaks = tl.maximum(values, peaks)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, winners, VOCAB))


@triton.jit
def _gaps(logits, ids, peak, temperature, widest, VOCAB: tl.constexpr):
    gaps = tl.abs(peak - tl.load(logits + ids, mask=ids < VOCAB, other=float("-inf"))) / temperature
    return tl.where(gaps > widest, float("inf"), gaps)


@triton.jit
def _odds(gap_bits):
    return tl.exp(-tl.minimum(gap_bits, _INFINITE_GAP).to(tl.float32, bitcast=True))


@triton.jit
def _weigh(logits, peak, temperature, widest, pivots, VOCAB: tl.constexpr, TILE: tl.constexpr, BY_ODDS: tl.constexpr):
    """For each pivot, the number of tokens whose gap is at most that, or the sum of their odds."""
    sums = tl.zeros([_PIVOTS, TILE], tl.float32)
    for first in range(0, VOCAB, TILE):
        gaps = _gaps(logits, first + tl.arange(0, TILE)[None, :], peak, temperature, widest, VOCAB)
        is_within = gaps.to(tl.int32, bitcast=True) <= pivots[:, None]
        if BY_ODDS:
            sums += tl.where(is_within, tl.exp(-gaps), 0.0)
        else:
            sums += is_within.to(tl.float32)
    return tl.sum(sums, axis=1)


@triton.jit
def _cut(logits, peak, temperature, widest, target, VOCAB: tl.constexpr, TILE: tl.constexpr, BY_ODDS: tl.constexpr):
    """The fewest tokens whose weight reaches `target`. Each pass settles three of the bound's 31 bits."""
    bound = tl.full([], 0, tl.int32)
    below = tl.full([], 0.0, tl.float32)
    for step in range(11):
        shift = tl.maximum(28 - 3 * step, 0)
        pivots = bound + (tl.arange(0, _PIVOTS) << shift) + ((1 << shift) - 1)
        weights = _weigh(logits, peak, temperature, widest, pivots, VOCAB, TILE, BY_ODDS)
        is_short = (weights < target) & (pivots < _INFINITE_GAP)  # by rounding, all of them may fall short
        bound += tl.sum(is_short.to(tl.int32)) << shift
        below = tl.maximum(below, tl.max(tl.where(is_short, weights, 0.0)))
    ties = target - below
    if BY_ODDS:
        ties = tl.ceil(ties / tl.maximum(_odds(bound), 1e-30))
    return bound, tl.maximum(ties, 1.0)


@triton.jit
def _race(logits, peak, temperature, widest, bound, ties, stream, VOCAB: tl.constexpr, TILE: tl.constexpr):
    scores = tl.full([TILE], float("-inf"), tl.float32)
    winners = tl.zeros([TILE], tl.int32)
    for first in range(0, VOCAB, TILE):
        ids = first + tl.arange(0, TILE)
        gaps = _gaps(logits, ids, peak, temperature, widest, VOCAB)
        bits = gaps.to(tl.int32, bitcast=True)
        is_tie = (bits == bound).to(tl.float32)
        is_kept = (bits < bound) | ((bits == bound) & (tl.cumsum(is_tie) <= ties))
        ties -= tl.sum(is_tie)
        drawn = tl.where(is_kept, _gumbel_noise(stream, ids) - gaps, float("-inf"))
        winners = tl.where(drawn > scores, ids, winners)
        scores = tl.maximum(drawn, scores)
    return tl.min(tl.where(scores == tl.max(scores), winners, VOCAB))


@triton.jit
def _gumbel_noise(stream, ids):
    bits = stream + ids.to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = tl.minimum(tl.maximum((bits >> 11).to(tl.float32) * 2.0**-53, 2.0**-54), 1 - 2.0**-24)
    # -log(1 - u), by its series where the subtraction would lose u's digits.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 2.0**-5, series, -tl.log(1 - uniform)))
