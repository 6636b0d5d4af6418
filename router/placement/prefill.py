"""How long a worker takes to prefill, learned from first tokens and from the engine's own timing counters."""

import math

from worker.protocol.feed import Load

# Attention makes a token at this position cost twice the first. Right for an 8B model, and near enough for others.
DOUBLING_TOKENS = 24_000
HOST_TOKEN_WORK = 0.1  # copying a token's KV back from the host, as a share of computing it
DEFAULT_TOKEN_S = 27e-6
FASTEST_TOKEN_S, SLOWEST_TOKEN_S = 1e-6, 0.1
WORKER_SPREAD = 8  # how many times faster or slower than its fleet a worker can count as
MIN_SAMPLE_TOKENS = 32
KEPT_SHARE = 0.98  # of the past, at each sample
MIN_SAMPLES = 4
SAME_SPEED_SHARE = 0.15


def prefill_work(start: int, end: int) -> float:
    """The work of computing positions `start` to `end`, in tokens at the start of a prompt."""
    return (end - start) * (1 + (start + end) / (2 * DOUBLING_TOKENS))


class PrefillFit:
    """A running least-squares fit of seconds = token_s * work + step_s, over single prefills.

    A reply that is not streamed is no sample: its time also holds queueing and decode, which nothing tells apart.
    """

    def __init__(self) -> None:
        self.token_s: float | None = None
        self.error_s = math.inf  # the standard error of `token_s`
        self._samples = self._w = self._ww = self._t = self._wt = self._tt = 0.0

    def observe(self, work: float, seconds: float) -> None:
        self._samples = self._samples * KEPT_SHARE + 1
        self._w = self._w * KEPT_SHARE + work
        self._ww = self._ww * KEPT_SHARE + work * work
        self._t = self._t * KEPT_SHARE + seconds
        self._wt = self._wt * KEPT_SHARE + work * seconds
        self._tt = self._tt * KEPT_SHARE + seconds * seconds
        self._solve()

    def _solve(self) -> None:
        samples = self._samples + 0.1  # prompts of one length cannot tell the two terms apart: then prefer `token_s`
        determinant = self._ww * samples - self._w**2
        step_s = max(0.0, (self._ww * self._t - self._w * self._wt) / determinant)
        token_s = (self._wt - step_s * self._w) / self._ww
        if token_s <= 0:
            return
        self.token_s = token_s
        if self._samples >= MIN_SAMPLES:
            variance = max(0.0, self._tt - token_s * self._wt - step_s * self._t) / (self._samples - 2)
            self.error_s = math.sqrt(variance * samples / determinant)

    def beside(self, fleet: "PrefillFit") -> tuple[float, bool]:
        """Seconds a token, and whether a bound cut that short.

        A worker counts as faster or slower than the fleet only when that is beyond doubt.
        """
        learned_s = fleet_s = fleet.token_s or DEFAULT_TOKEN_S
        if self.token_s and abs(self.token_s - fleet_s) >= max(3 * self.error_s, SAME_SPEED_SHARE * fleet_s):
            learned_s = self.token_s
        token_s = min(max(learned_s, fleet_s / WORKER_SPREAD), fleet_s * WORKER_SPREAD)
        token_s = min(max(token_s, FASTEST_TOKEN_S), SLOWEST_TOKEN_S)
        return token_s, token_s != learned_s


def counted_prefill(before: Load, after: Load) -> tuple[float, float] | None:
    """The work and the seconds of the one prefill that an engine has counted between two reports.

    Prompts that share a step are each counted with the whole step's time, so several together are no sample.
    """
    tokens, seconds = after.prefill_tokens - before.prefill_tokens, after.prefill_s - before.prefill_s
    if after.prefills != before.prefills + 1 or before.waiting or after.waiting:
        return None
    return (prefill_work(0, tokens), seconds) if tokens >= MIN_SAMPLE_TOKENS and 0 < seconds < math.inf else None
