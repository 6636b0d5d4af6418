"""Compares the new pools with the old, and says whether a rollout goes on. Pure.

New pools get the first turns and old ones keep the running conversations, so raw figures would condemn any new pool.
Each kind of request is therefore compared with the same kind.
"""

import math
from typing import Literal

from msgspec import Struct

from ..config.schema import RolloutSpec
from ..replication.revisions import Progress
from ..scheduling.canary import CanaryMetrics, PoolReadiness, Sums

MIN_KIND_SAMPLES = 3
EARLY_ERRORS = 3  # with this many, a step need not run to its end to fail
_NO_COUNTS = (
    "report no cached tokens: `warmroute doctor` names the engine's flag, `--stream-usage` asks other engines for "
    "them, and `max_hit_rate_drop: 1` does without this gate"
)


class Gate(Struct):
    """`value` is None while there is nothing to compare, and the gate then does not fail."""

    value: float | None
    limit: float

    @property
    def fails(self) -> bool:
        return self.value is not None and self.value > self.limit


class Verdict(Struct):
    action: Literal["wait", "advance", "finish", "roll_back"]
    message: str
    samples: int = 0
    gates: dict[str, Gate] = {}


def judge(
    rules: RolloutSpec, progress: Progress, readiness: PoolReadiness, new: CanaryMetrics, old: CanaryMetrics, now: float
) -> Verdict:
    limits, elapsed_s, samples = rules.gates, now - progress.since, round(new.samples)
    gates = {
        "error_rate": Gate(_error_rise(new, old), limits.max_error_rate),
        "ttft_ratio": Gate(_ttft_ratio(new, old, limits.min_samples), limits.max_ttft_ratio),
        "hit_rate_drop": Gate(_hit_rate_drop(new, old, limits.min_samples), limits.max_hit_rate_drop),
    }

    def verdict(action: Literal["wait", "advance", "finish", "roll_back"], message: str) -> Verdict:
        return Verdict(action, message, samples, gates)

    if not readiness.old_ready and readiness.ready:
        return verdict("finish", "the old pools have no ready worker")
    if new.faults:
        return verdict("roll_back", new.faults[0])
    over = elapsed_s >= rules.step_s
    if progress.step and samples >= limits.min_samples:
        for name, gate in gates.items():
            if gate.fails and (over or (name == "error_rate" and new.errors >= EARLY_ERRORS)):
                reason = f"the gate {name} failed: {gate.value:.3g} against a limit of {gate.limit:g}"
                return verdict("roll_back", f"{reason}, over {samples} requests")
    next_percent = rules.steps[min(progress.step, len(rules.steps) - 1)]
    if readiness.bearable_percent < next_percent - 1e-6 and (over or not progress.step):
        lack = f"{readiness.ready} of {readiness.wanted} new workers are ready, too few for {next_percent:g}%"
        late = elapsed_s > rules.ready_timeout_s + (rules.step_s if progress.step else 0)
        return verdict("roll_back", f"after {rules.ready_timeout_s:g} s, {lack}") if late else verdict("wait", lack)
    if progress.step and not over:
        return verdict("wait", f"watching this step for {rules.step_s:g} s")
    if progress.step and samples < limits.min_samples:
        return verdict("wait", f"waiting for traffic: {samples} of {limits.min_samples} requests on the new pools")
    if progress.step and limits.max_hit_rate_drop < 1 and (side := _uncounted_side(new, old, limits.min_samples)):
        return verdict("wait", f"the hit rate cannot be compared, since the {side} pools {_NO_COUNTS}")
    return verdict("advance", "the gates hold")


def _uncounted_side(new: CanaryMetrics, old: CanaryMetrics, min_samples: int) -> str | None:
    """Which pools, if either, have served enough to compare but told too little of their hits."""
    pairs = _pairs(new, old, min_samples)
    for side, name in enumerate(("new", "old")):
        if pairs and sum(pair[side].counted for pair in pairs) < min_samples / 2:
            return name
    return "new" if pairs and min_samples and _hit_rate_drop(new, old, min_samples) is None else None


def _error_rise(new: CanaryMetrics, old: CanaryMetrics) -> float | None:
    return new.errors / new.samples - old.errors / max(1.0, old.samples) if new.samples else None


def _pairs(new: CanaryMetrics, old: CanaryMetrics, min_samples: int) -> list[tuple[Sums, Sums]]:
    """The kinds that both have, if those are enough to mean something."""
    pairs = [(sums, old.kinds[kind]) for kind, sums in new.kinds.items() if kind in old.kinds]
    pairs = [(ours, theirs) for ours, theirs in pairs if theirs.requests >= MIN_KIND_SAMPLES]
    return pairs if all(sum(pair[side].requests for pair in pairs) >= min_samples / 2 for side in (0, 1)) else []


def _ttft_ratio(new: CanaryMetrics, old: CanaryMetrics, min_samples: int) -> float | None:
    """Of geometric means, which one very long prompt cannot sway."""
    pairs = _pairs(new, old, min_samples)
    excess = sum(ours.log_ttft - ours.requests * theirs.log_ttft / theirs.requests for ours, theirs in pairs)
    return math.exp(excess / sum(ours.requests for ours, _ in pairs)) if pairs else None


def _hit_rate_drop(new: CanaryMetrics, old: CanaryMetrics, min_samples: int) -> float | None:
    pairs = [
        (ours, theirs) for ours, theirs in _pairs(new, old, min_samples) if ours.prompt_tokens * theirs.prompt_tokens
    ]
    lost = sum(a.prompt_tokens * b.cached_tokens / b.prompt_tokens - a.cached_tokens for a, b in pairs)
    return lost / sum(ours.prompt_tokens for ours, _ in pairs) if pairs else None
