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
MIN_SAMPLE_S = 1e-6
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
        self._samples = self._w = self._ww = self._t = self._wt = self._tt = 0.0

    def observe(self, work: float, seconds: float) -> None:
        self._samples = self._samples * KEPT_SHARE + 1
        self._w = self._w * KEPT_SHARE + work
        self._ww = self._ww * KEPT_SHARE + work * work
        self._t = self._t * KEPT_SHARE + seconds
        self._wt = self._wt * KEPT_SHARE + work * seconds
        self._tt = self._tt * KEPT_SHARE + seconds * seconds

    def line(self) -> tuple[float, float]:
        """`token_s` and `step_s`."""
        if not self._samples:
            return DEFAULT_TOKEN_S, 0.0
        samples = self._samples + 0.1  # prompts of one length cannot tell the two terms apart: then prefer `token_s`
        step_s = max(0.0, (self._ww * self._t - self._w * self._wt) / (self._ww * samples - self._w**2))
        token_s = (self._wt - step_s * self._w) / self._ww
        return (token_s, step_s) if token_s > 0 else (self._t / self._w or DEFAULT_TOKEN_S, 0.0)

    def beside(self, fleet_line: tuple[float, float]) -> tuple[float, bool]:
        """Seconds a token, and whether a bound cut that short."""
        fleet_s = fleet_line[0]
        learned_s = fleet_s * self._slowdown(*fleet_line)
        token_s = min(max(learned_s, fleet_s / WORKER_SPREAD), fleet_s * WORKER_SPREAD)
        token_s = min(max(token_s, FASTEST_TOKEN_S), SLOWEST_TOKEN_S)
        return token_s, token_s != learned_s

    def _slowdown(self, token_s: float, step_s: float) -> float:
        """Its times as a multiple of the fleet's for the same prompts, or 1 unless the difference is beyond doubt.

        A line of its own would not do: a worker that has had only short prompts would count its steps as prefill.
        """
        if self._samples < MIN_SAMPLES:
            return 1.0
        expected_squares = token_s**2 * self._ww + 2 * token_s * step_s * self._w + step_s**2 * self._samples
        products = token_s * self._wt + step_s * self._t
        slowdown = products / expected_squares
        variance = max(0.0, self._tt - slowdown * products) / (self._samples - 1)
        doubt = max(3 * math.sqrt(variance / expected_squares), SAME_SPEED_SHARE)
        return slowdown if abs(slowdown - 1) >= doubt else 1.0


class PrefillTime:
    """The time that a worker has lately had a prompt to compute, for each token that it computed.

    Unlike the fit, it needs no prefill that ran alone, so it is also known for a worker that has always been saturated.
    """

    def __init__(self) -> None:
        self._tokens = 0.0
        self._seconds = 0.0

    def observe(self, tokens: int, seconds: float) -> None:
        self._tokens = self._tokens * KEPT_SHARE + tokens
        self._seconds = self._seconds * KEPT_SHARE + seconds

    @property
    def token_s(self) -> float | None:
        return self._seconds / self._tokens if self._tokens >= MIN_SAMPLE_TOKENS else None


def counted_prefill(before: Load, after: Load) -> tuple[float, float] | None:
    """The work and the seconds of the one prefill that an engine has counted between two reports.

    Prompts that share a step are each counted with the whole step's time, so several together are no sample.
    """
    tokens, seconds = after.prefill_tokens - before.prefill_tokens, after.prefill_s - before.prefill_s
    if after.prefills != before.prefills + 1 or before.waiting or after.waiting:
        return None
    return (prefill_work(0, tokens), seconds) if tokens >= MIN_SAMPLE_TOKENS and seconds >= MIN_SAMPLE_S else None
