"""The rollout gates: compares the new pools' canary metrics with the old pools', and gives a verdict. Pure.

New pools get the first turns and old ones keep the running conversations, so raw figures would condemn any new pool.
Each kind of request (first or returning, streamed or whole) is therefore compared with the same kind.
"""

import math
from typing import Literal

from msgspec import Struct

from ..config.schema import RolloutSpec
from ..replication.revisions import Progress
from ..scheduling.canary import CanaryMetrics, PoolReadiness, Sums

MIN_KIND_SAMPLES = 3
EARLY_ERRORS = 3  # with this many errors, `error_rate` can fail a step before its time is over
ALL_FAILED = 5  # so many errors with no success fail a step, however few samples that is
OLD_ABSENT_S = 10.0  # for this long the old pools must have no ready worker, before the remaining steps are skipped
_NO_COUNTS = (
    "report no cached tokens: `warmroute doctor` names the engine's flag, `--stream-usage` asks other engines for "
    "them, and `max_hit_rate_drop: 1` does without this gate"
)


Action = Literal["wait", "advance", "finish", "roll_back"]


class Gate(Struct):
    """One figure and its limit. `value` is None while there is nothing to compare, and the gate then does not fail."""

    value: float | None
    limit: float

    @property
    def fails(self) -> bool:
        return self.value is not None and self.value > self.limit


class Verdict(Struct):
    """What one model's rollout should do next, and why. `finish` skips the remaining steps."""

    action: Action
    message: str
    samples: int = 0
    gates: dict[str, Gate] = {}


def judge(
    rules: RolloutSpec, progress: Progress, readiness: PoolReadiness, new: CanaryMetrics, old: CanaryMetrics, now: float
) -> Verdict:
    limits = rules.gates
    elapsed_s = now - progress.since
    samples = round(new.samples)
    gates = {
        "error_rate": Gate(_error_rise(new, old), limits.max_error_rate),
        "ttft_ratio": Gate(_ttft_ratio(new, old, limits.min_samples), limits.max_ttft_ratio),
        "hit_rate_drop": Gate(_hit_rate_drop(new, old, limits.min_samples), limits.max_hit_rate_drop),
    }

    def verdict(action: Action, message: str) -> Verdict:
        return Verdict(action, message, samples, gates)

    is_only_pool = readiness.ready > 0 and not readiness.old_ready
    has_traffic = progress.step > 0  # in step 0, the new workers only get ready
    step_is_over = has_traffic and elapsed_s >= rules.step_s
    if failure := _failure(new, gates, limits.min_samples, step_is_over):
        return verdict("roll_back", failure)
    if new.overdue > limits.max_error_rate * (new.samples + new.overdue):
        return verdict("wait", f"{new.overdue} streams on the new pools are long overdue for their first token")
    if is_only_pool and new.errors > limits.max_error_rate * new.samples:
        return verdict("wait", f"the old pools have no ready worker, and {new.errors:g} requests failed on the new")
    if is_only_pool and readiness.old_absent_s >= OLD_ABSENT_S:
        return verdict("finish", "the old pools have no ready worker")
    if has_traffic and not step_is_over:
        return verdict("wait", f"watching this step for {rules.step_s:g} s")
    next_percent = rules.steps[min(progress.step, len(rules.steps) - 1)]
    if readiness.bearable_percent < next_percent - 1e-6:
        lack = f"{readiness.ready} of {readiness.wanted} new workers are ready, too few for {next_percent:g}%"
        deadline_s = rules.ready_timeout_s + (rules.step_s if has_traffic else 0)
        if elapsed_s > deadline_s:
            return verdict("roll_back", f"after {rules.ready_timeout_s:g} s, {lack}")
        return verdict("wait", lack)
    if has_traffic and samples < limits.min_samples:
        return verdict("wait", f"waiting for traffic: {samples} of {limits.min_samples} requests on the new pools")
    if has_traffic and 0 < new.samples == new.errors:
        return verdict("wait", "the new pools have yet to serve a request")
    if has_traffic and limits.max_hit_rate_drop < 1:
        side = _uncounted_side(new, old, limits.min_samples)
        if side:
            return verdict("wait", f"the hit rate cannot be compared, since the {side} pools {_NO_COUNTS}")
    if has_traffic and rules.steps[progress.step - 1] < 100 and _lacks_baseline(new, old, limits.min_samples):
        return verdict("wait", "waiting for traffic: the old pools have served too few like requests to compare")
    return verdict("advance", "the last step passed its gates" if has_traffic else "the new workers are ready")


def _failure(new: CanaryMetrics, gates: dict[str, Gate], min_samples: int, step_is_over: bool) -> str | None:
    """Why the rollout must go back, if it must."""
    if new.faults:
        return new.faults[0]
    samples = round(new.samples)
    has_enough = samples >= min_samples
    for name, gate in gates.items():
        is_clear = has_enough and step_is_over
        if name == "error_rate":
            is_clear |= (has_enough and new.errors >= EARLY_ERRORS) or new.errors == new.samples >= ALL_FAILED
        if gate.fails and is_clear:
            return (
                f"the gate {name} failed: {gate.value:.3g} against a limit of {gate.limit:g}, over {samples} requests"
            )
    return None


def _lacks_baseline(new: CanaryMetrics, old: CanaryMetrics, min_samples: int) -> bool:
    """Whether the new pools have served enough prompts to compare, and the old pools not yet."""
    needed = min_samples / 2
    has_canary = sum(sums.requests for sums in new.kinds.values()) >= needed
    return needed >= MIN_KIND_SAMPLES and has_canary and not _pairs(new, old, min_samples)


def _uncounted_side(new: CanaryMetrics, old: CanaryMetrics, min_samples: int) -> str | None:
    """Which pools, if either, have served enough requests to compare, but too few with a count of cached tokens."""
    pairs = _pairs(new, old, min_samples)
    if not pairs:
        return None
    if sum(canary.counted for canary, _ in pairs) < min_samples / 2:
        return "new"
    if sum(baseline.counted for _, baseline in pairs) < min_samples / 2:
        return "old"
    if min_samples and _hit_rate_drop(new, old, min_samples) is None:
        return "new"
    return None


def _error_rise(new: CanaryMetrics, old: CanaryMetrics) -> float | None:
    """The new pools' error rate, less the old pools'."""
    if not new.samples:
        return None
    return new.errors / new.samples - old.errors / max(1.0, old.samples)


def _pairs(new: CanaryMetrics, old: CanaryMetrics, min_samples: int) -> list[tuple[Sums, Sums]]:
    """The (canary, baseline) sums of each kind of request that both sides served. Empty if either side has too few."""
    pairs = []
    for kind, canary in new.kinds.items():
        baseline = old.kinds.get(kind)
        if baseline is not None and baseline.requests >= MIN_KIND_SAMPLES:
            pairs.append((canary, baseline))
    canary_requests = sum(canary.requests for canary, _ in pairs)
    baseline_requests = sum(baseline.requests for _, baseline in pairs)
    return pairs if min(canary_requests, baseline_requests) >= min_samples / 2 else []


def _ttft_ratio(new: CanaryMetrics, old: CanaryMetrics, min_samples: int) -> float | None:
    """The ratio of the geometric mean times to first token, which one very long prompt cannot sway."""
    pairs = _pairs(new, old, min_samples)
    if not pairs:
        return None
    log_excess = 0.0
    for canary, baseline in pairs:
        log_excess += canary.log_ttft - canary.requests * baseline.log_ttft / baseline.requests
    return math.exp(log_excess / sum(canary.requests for canary, _ in pairs))


def _hit_rate_drop(new: CanaryMetrics, old: CanaryMetrics, min_samples: int) -> float | None:
    """The share of the new pools' prompt tokens that missed, and would have hit at the old pools' rates."""
    lost_tokens = 0.0
    prompt_tokens = 0.0
    for canary, baseline in _pairs(new, old, min_samples):
        if canary.prompt_tokens and baseline.prompt_tokens:
            expected_tokens = canary.prompt_tokens * baseline.cached_tokens / baseline.prompt_tokens
            lost_tokens += expected_tokens - canary.cached_tokens
            prompt_tokens += canary.prompt_tokens
    return lost_tokens / prompt_tokens if prompt_tokens else None
