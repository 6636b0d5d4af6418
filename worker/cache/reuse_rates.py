"""How soon idle blocks are reused, learned from one cache's own traffic.

A worker sees few reuses, so the model is small. The reuse rate is one curve over age, times one factor for each feature
of the block's class. Each reuse count also has a curve of its own, which departs from the common one as its
observations grow.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from operator import mul

from .idle_interval import BlockClass, Cohort

AGE_EDGES = (0, 1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # in epochs
FIRST_FIT_REUSES = 8  # until this many reuses are seen, every age and class has the same hit density
# How many observed reuses move an estimate half way from its prior:
CURVE_PRIOR_REUSES = 4.0  # the common curve, at one age
FACTOR_PRIOR_REUSES = 8.0  # the factor of one feature's bucket
OWN_CURVE_PRIOR_REUSES = 16.0  # one reuse count's curve, at one age
MEMORY_EPOCHS = 1024

_WIDTHS = [high - low for low, high in pairwise(AGE_EDGES)]
_MIDDLES = [(low + high) / 2 for low, high in pairwise(AGE_EDGES)]
_BAND_OF_AGE = [bisect_right(AGE_EDGES, age) - 1 for age in range(AGE_EDGES[-1])]

Row = list[float]  # one value for each age band, between two of `AGE_EDGES`


class _Observations:
    """One class's reuses by age band, and the epochs that its blocks spent idle: cached, or already evicted."""

    def __init__(self) -> None:
        self.reuses = [0.0] * len(_WIDTHS)
        self.cached = [0.0] * len(_WIDTHS)
        self.evicted = [0.0] * len(_WIDTHS)


class ReuseRates:
    """Counts reuses and idle time by class and age, fits the model to them, and derives hit densities."""

    def __init__(self) -> None:
        self._observations: defaultdict[BlockClass, _Observations] = defaultdict(_Observations)
        self._reuses_after_eviction = 0.0
        # A router may send a prompt anywhere once it has been evicted, so this worker sees only some of those reuses.
        self._seen_share = 1.0
        self._factors: list[dict[int, float]] = [{} for _ in BlockClass._fields]
        self._curve: Row = []
        self._curve_by_reuse_count: dict[int, Row] = {}
        self._hit_densities: dict[BlockClass, Row] = {}

    def hit_density(self, block_class: BlockClass, age: int) -> float:
        """Expected hits for each epoch that a block of this class and age is kept, at the best time to evict it."""
        if age >= len(_BAND_OF_AGE):
            return 0.0
        if not self._curve:
            return 1.0
        if block_class not in self._hit_densities:
            # A reply's blocks must be evicted before its prompt's, so their density is never the higher.
            factor = min(self._factor(block_class), self._factor(block_class._replace(holds_reply=0)))
            curve = self._curve_by_reuse_count.get(block_class.reuse_count, self._curve)
            self._hit_densities[block_class] = _hit_densities([factor * rate for rate in curve])
        return self._hit_densities[block_class][_BAND_OF_AGE[age]]

    def count_reuse(self, block_class: BlockClass, age: int, weight: float, *, after_eviction: bool) -> None:
        if age < len(_BAND_OF_AGE):
            self._observations[block_class].reuses[_BAND_OF_AGE[age]] += weight
            if after_eviction:
                self._reuses_after_eviction += weight

    def count_idle_epoch(self, cohort: Cohort, age: int) -> None:
        observed = self._observations[cohort.block_class]
        observed.cached[_BAND_OF_AGE[age]] += cohort.cached
        observed.evicted[_BAND_OF_AGE[age]] += cohort.evicted

    def fit(self, epochs: int) -> None:
        """One round of iterative proportional fitting, from where the last one ended `epochs` ago."""
        self._decay(math.exp(-epochs / MEMORY_EPOCHS))
        reuses = {block_class: sum(observed.reuses) for block_class, observed in self._observations.items()}
        if not self._curve and sum(reuses.values()) < FIRST_FIT_REUSES:
            return
        idle_epochs = {
            block_class: self._visible_idle(observed) for block_class, observed in self._observations.items()
        }
        self._curve = _curve(*self._totals(idle_epochs, idle_epochs))
        self._fit_factors(reuses, {block_class: _dot(self._curve, row) for block_class, row in idle_epochs.items()})
        for reuse_count in {block_class.reuse_count for block_class in idle_epochs}:
            self._fit_own_curve(reuse_count, idle_epochs)
        expected_after_eviction = sum(
            self._factor(block_class) * _dot(self._curve, observed.evicted)
            for block_class, observed in self._observations.items()
        )
        self._seen_share = min(1.0, (self._reuses_after_eviction + 1) / (expected_after_eviction + 1))
        self._hit_densities.clear()

    def _visible_idle(self, observed: _Observations) -> Row:
        """The idle epochs during which this worker would have seen a reuse."""
        bands = zip(observed.cached, observed.evicted, strict=True)
        return [cached + self._seen_share * evicted for cached, evicted in bands]

    def _fit_own_curve(self, reuse_count: int, idle_epochs: dict[BlockClass, Row]) -> None:
        classes = [block_class for block_class in idle_epochs if block_class.reuse_count == reuse_count]
        bands = zip(*self._totals(classes, idle_epochs), self._curve, strict=True)
        self._curve_by_reuse_count[reuse_count] = [
            _smoothed_rate(reuses, idle, common_rate, OWN_CURVE_PRIOR_REUSES) for reuses, idle, common_rate in bands
        ]

    def _decay(self, share: float) -> None:
        self._reuses_after_eviction *= share
        for observed in self._observations.values():
            for row in (observed.reuses, observed.cached, observed.evicted):
                row[:] = [share * count for count in row]

    def _factor(self, block_class: BlockClass) -> float:
        """The prior is Laplace's rule of succession: a prefix reused n times has odds of n + 1 to be reused again."""
        learned = math.prod(
            factors.get(bucket, 1.0) for factors, bucket in zip(self._factors, block_class, strict=True)
        )
        return (block_class.reuse_count + 1) * learned

    def _totals(self, classes: Iterable[BlockClass], idle_epochs: dict[BlockClass, Row]) -> tuple[Row, Row]:
        """By age band: the reuses of these classes, and their idle epochs scaled by their factors."""
        factors = {block_class: self._factor(block_class) for block_class in classes}
        reuses = zip(*(self._observations[block_class].reuses for block_class in factors), strict=True)
        idle = zip(*(idle_epochs[block_class] for block_class in factors), strict=True)
        return [sum(band) for band in reuses], [_dot(factors.values(), band) for band in idle]

    def _fit_factors(self, reuses: dict[BlockClass, float], expected: dict[BlockClass, float]) -> None:
        """`expected` is the reuses that the curve alone predicts."""
        for feature, factors in enumerate(self._factors):
            factors.clear()
            seen: defaultdict[int, float] = defaultdict(float)
            predicted: defaultdict[int, float] = defaultdict(float)
            for block_class, count in reuses.items():
                seen[block_class[feature]] += count
                predicted[block_class[feature]] += expected[block_class] * self._factor(block_class)
            # The overall rate is the curve's to carry, so that a factor of 1 means an average block.
            scale = (sum(seen.values()) + 1) / (sum(predicted.values()) + 1)
            for bucket, count in seen.items():
                factors[bucket] = _smoothed_rate(count, scale * predicted[bucket], 1.0, FACTOR_PRIOR_REUSES)


def _curve(reuses: Row, idle_epochs: Row) -> Row:
    """The reuse rate by age band. With no observations it falls as 1/age, so that the oldest block leaves first."""
    rates = [_smoothed_rate(reuses[0], idle_epochs[0], (sum(reuses) + 1) / (sum(idle_epochs) + 1), CURVE_PRIOR_REUSES)]
    for count, idle, (before, middle) in zip(reuses[1:], idle_epochs[1:], pairwise(_MIDDLES), strict=True):
        rates.append(_smoothed_rate(count, idle, rates[-1] * before / middle, CURVE_PRIOR_REUSES))
    return rates


def _dot(first: Iterable[float], second: Iterable[float]) -> float:
    return float(sum(map(mul, first, second)))


def _smoothed_rate(reuses: float, idle: float, prior_rate: float, prior_reuses: float) -> float:
    """Reuses for each idle epoch, as if `prior_reuses` more had been observed at `prior_rate`."""
    return prior_rate * (reuses + prior_reuses) / (prior_rate * idle + prior_reuses)


def _hit_densities(rates: Row) -> Row:
    """For each band, the best ratio of hits to time kept, over every age at which the block could be given up."""
    chances = [-math.expm1(-rate * width) for rate, width in zip(rates, _WIDTHS, strict=True)]
    densities = []
    for start in range(len(rates)):
        hits = 0.0  # the chance of a hit so far
        kept = 0.0  # the epochs that the block is expected to have been kept
        best = 0.0
        for chance, rate in zip(chances[start:], rates[start:], strict=True):
            kept += (1 - hits) * chance / rate
            hits += (1 - hits) * chance
            best = max(best, hits / kept)
        densities.append(best)
    return densities
