"""How long a worker takes to prefill, learned from its replies."""

import math

# Attention makes a token at this position cost twice the first. Right for an 8B model, and near enough for others.
DOUBLING_TOKENS = 24_000
HOST_TOKEN_WORK = 0.1  # copying a token's KV back from the host, as a share of computing it
DEFAULT_TOKEN_S = 27e-6
KEPT_SHARE = 0.98  # of the past, at each sample
MIN_SAMPLES = 4
SAME_SPEED_SHARE = 0.15


def prefill_work(start: int, end: int) -> float:
    """The work of computing positions `start` to `end`, in tokens at the start of a prompt."""
    return (end - start) * (1 + (start + end) / (2 * DOUBLING_TOKENS))


class PrefillFit:
    """A running least-squares fit of seconds = token_s * work + step_s * steps.

    A stream's first token is one step. A whole reply took one step for each token, so it teaches too, if less.
    """

    def __init__(self) -> None:
        self.token_s: float | None = None
        self.error_s = math.inf  # the standard error of `token_s`
        self._samples = self._ww = self._ws = self._ss = self._wt = self._st = self._tt = 0.0

    def observe(self, work: float, steps: int, seconds: float) -> None:
        self._samples = self._samples * KEPT_SHARE + 1
        self._ww = self._ww * KEPT_SHARE + work * work
        self._ws = self._ws * KEPT_SHARE + work * steps
        self._ss = self._ss * KEPT_SHARE + steps * steps
        self._wt = self._wt * KEPT_SHARE + work * seconds
        self._st = self._st * KEPT_SHARE + steps * seconds
        self._tt = self._tt * KEPT_SHARE + seconds * seconds
        self._solve()

    def _solve(self) -> None:
        ss = self._ss + 0.1  # prompts of one length cannot tell the two terms apart: then prefer `token_s`
        determinant = self._ww * ss - self._ws**2
        step_s = max(0.0, (self._ww * self._st - self._ws * self._wt) / determinant)
        token_s = (self._wt - step_s * self._ws) / self._ww
        if token_s <= 0:
            return
        self.token_s = token_s
        if self._samples >= MIN_SAMPLES:
            variance = max(0.0, self._tt - token_s * self._wt - step_s * self._st) / (self._samples - 2)
            self.error_s = math.sqrt(variance * ss / determinant)

    def beside(self, fleet: "PrefillFit") -> float:
        """Seconds a token. A worker counts as faster or slower than the fleet only when that is beyond doubt."""
        fleet_s = fleet.token_s or DEFAULT_TOKEN_S
        if self.token_s is None or abs(self.token_s - fleet_s) < max(3 * self.error_s, SAME_SPEED_SHARE * fleet_s):
            return fleet_s
        return min(max(self.token_s, fleet_s / 8), fleet_s * 8)
