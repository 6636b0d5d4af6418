"""How soon unused blocks are wanted again, learned from one cache's own traffic.

A worker sees few returns, so the model is small: the rate of return is a curve over age, times one factor for each
part of the block's kind. Each generation bends the curve as its own evidence grows.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from operator import mul

from .stay import Cohort, Kind

AGE_EDGES = (0, 1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # in epochs
FIRST_FIT_RETURNS = 8  # until it has seen this many, every age and kind is worth the same
PRIOR_RETURNS = 4.0  # the evidence that moves the curve half way from its prior
FACTOR_RETURNS = 8.0  # the same for a factor
BEND_RETURNS = 16.0  # the same for one generation at one age
MEMORY_EPOCHS = 1024

_WIDTHS = [high - low for low, high in pairwise(AGE_EDGES)]
_MIDDLES = [(low + high) / 2 for low, high in pairwise(AGE_EDGES)]
_BANDS = [bisect_right(AGE_EDGES, age) - 1 for age in range(AGE_EDGES[-1])]

Row = list[float]  # by band of age


class _Evidence:
    """One kind's returns, and the epochs that its blocks spent waiting for them, in the cache and in the history."""

    def __init__(self) -> None:
        self.returns = [0.0] * len(_WIDTHS)
        self.cached = [0.0] * len(_WIDTHS)
        self.evicted = [0.0] * len(_WIDTHS)


class ReturnRates:
    def __init__(self) -> None:
        self._evidence: defaultdict[Kind, _Evidence] = defaultdict(_Evidence)
        self._late_returns = 0.0  # those that came after eviction
        # A router may send a prompt anywhere once it has been evicted, so only a share of late returns is seen.
        self._seen_share = 1.0
        self._factors: list[dict[int, float]] = [{} for _ in Kind._fields]
        self._curve: Row = []
        self._bent: dict[int, Row] = {}
        self._worths: dict[Kind, Row] = {}

    def worth(self, kind: Kind, age: int) -> float:
        """The hits to be expected for each epoch that a block is kept, if it is kept for the best time."""
        if age >= len(_BANDS):
            return 0.0
        if not self._curve:
            return 1.0
        if kind not in self._worths:
            # A reply must leave before its prompt, so it is never worth more.
            factor = min(self._factor(kind), self._factor(kind._replace(reply=0)))
            self._worths[kind] = _worths([factor * rate for rate in self._bent.get(kind.generation, self._curve)])
        return self._worths[kind][_BANDS[age]]

    def count_return(self, kind: Kind, age: int, weight: float, *, late: bool) -> None:
        if age < len(_BANDS):
            self._evidence[kind].returns[_BANDS[age]] += weight
            self._late_returns += weight * late

    def count_wait(self, cohort: Cohort, age: int) -> None:
        evidence = self._evidence[cohort.kind]
        evidence.cached[_BANDS[age]] += cohort.cached
        evidence.evicted[_BANDS[age]] += cohort.evicted

    def fit(self, epochs: int) -> None:
        """One round of proportional fitting, from where the last one ended `epochs` ago."""
        self._fade(math.exp(-epochs / MEMORY_EPOCHS))
        returns = {kind: sum(evidence.returns) for kind, evidence in self._evidence.items()}
        if not self._curve and sum(returns.values()) < FIRST_FIT_RETURNS:
            return
        waits = {
            kind: [cached + self._seen_share * evicted for cached, evicted in zip(e.cached, e.evicted, strict=True)]
            for kind, e in self._evidence.items()
        }
        self._curve = _curve(*self._totals(waits, waits))
        self._fit_factors(returns, {kind: _dot(self._curve, row) for kind, row in waits.items()})
        for generation in {kind.generation for kind in waits}:
            cells = zip(
                *self._totals([k for k in waits if k.generation == generation], waits), self._curve, strict=True
            )
            self._bent[generation] = [_shrunk(count, waited, rate, BEND_RETURNS) for count, waited, rate in cells]
        expected = sum(self._factor(kind) * _dot(self._curve, e.evicted) for kind, e in self._evidence.items())
        self._seen_share = min(1.0, (self._late_returns + 1) / (expected + 1))
        self._worths.clear()

    def _fade(self, share: float) -> None:
        self._late_returns *= share
        for evidence in self._evidence.values():
            for row in (evidence.returns, evidence.cached, evidence.evicted):
                row[:] = [share * count for count in row]

    def _factor(self, kind: Kind) -> float:
        """The prior is Laplace's rule of succession: what has come back n times has odds of n + 1 to do so again."""
        learned = math.prod(factors.get(level, 1.0) for factors, level in zip(self._factors, kind, strict=True))
        return (kind.generation + 1) * learned

    def _totals(self, kinds: Iterable[Kind], waits: dict[Kind, Row]) -> tuple[Row, Row]:
        """The returns of these kinds, and their waits scaled by their factors."""
        factors = {kind: self._factor(kind) for kind in kinds}
        returns = zip(*(self._evidence[kind].returns for kind in factors), strict=True)
        waited = zip(*(waits[kind] for kind in factors), strict=True)
        return [sum(band) for band in returns], [_dot(factors.values(), band) for band in waited]

    def _fit_factors(self, returns: dict[Kind, float], expected: dict[Kind, float]) -> None:
        """`expected` is the returns that the curve alone predicts."""
        for part, factors in enumerate(self._factors):
            factors.clear()
            seen: defaultdict[int, float] = defaultdict(float)
            predicted: defaultdict[int, float] = defaultdict(float)
            for kind, count in returns.items():
                seen[kind[part]] += count
                predicted[kind[part]] += expected[kind] * self._factor(kind)
            # The overall rate is the curve's to carry, so that a factor of 1 means an average block.
            scale = (sum(seen.values()) + 1) / (sum(predicted.values()) + 1)
            for level, count in seen.items():
                factors[level] = _shrunk(count, scale * predicted[level], 1.0, FACTOR_RETURNS)


def _curve(returns: Row, waits: Row) -> Row:
    """Where there is no evidence the rate falls as one over the age, so that the oldest leaves first."""
    rates = [_shrunk(returns[0], waits[0], (sum(returns) + 1) / (sum(waits) + 1), PRIOR_RETURNS)]
    for count, waited, (before, middle) in zip(returns[1:], waits[1:], pairwise(_MIDDLES), strict=True):
        rates.append(_shrunk(count, waited, rates[-1] * before / middle, PRIOR_RETURNS))
    return rates


def _dot(first: Iterable[float], second: Iterable[float]) -> float:
    return float(sum(map(mul, first, second)))


def _shrunk(returns: float, waited: float, prior_rate: float, prior_returns: float) -> float:
    return prior_rate * (returns + prior_returns) / (prior_rate * waited + prior_returns)


def _worths(rates: Row) -> Row:
    """For each band, the best ratio of hits to time kept, over every age at which the block could be given up."""
    chances = [-math.expm1(-rate * width) for rate, width in zip(rates, _WIDTHS, strict=True)]
    worths = []
    for start in range(len(rates)):
        hits = kept = best = 0.0
        for chance, rate in zip(chances[start:], rates[start:], strict=True):
            kept += (1 - hits) * chance / rate
            hits += (1 - hits) * chance
            best = max(best, hits / kept)
        worths.append(best)
    return worths
