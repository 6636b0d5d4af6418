"""How long KV takes from one worker to another, learned as prefill's rate is."""

import math

from .prefill import PrefillFit

TRUSTED_S = 60.0  # a rate this old is measured again
LONGEST_TRUSTED_S = 960.0


class Link:
    """One for all workers of a KV identity. A link that is too slow to use gives no samples, so it is tried anew."""

    def __init__(self) -> None:
        self.line: tuple[float, float] | None = None  # seconds for each token, and for each transfer
        self._fit = PrefillFit()
        self._due_s = -math.inf
        self._wait_s = TRUSTED_S
        self._is_on_trial = False

    def seconds(self, tokens: int) -> float | None:
        return self.line[0] * tokens + self.line[1] if self.line else None

    def is_due(self, now_s: float) -> bool:
        """Whether its rate is unknown, or old."""
        return now_s >= self._due_s

    def note_trial(self, now_s: float) -> None:
        """A transfer is made against the known rate. Each one in a row is followed by a longer wait."""
        if self.line:
            self._is_on_trial = True
            self._wait_s = min(2 * self._wait_s, LONGEST_TRUSTED_S)
            self._due_s = now_s + self._wait_s

    def observe(self, tokens: float, seconds: float, now_s: float) -> None:
        if self._is_on_trial or self.is_due(now_s):
            self._fit = PrefillFit()
        if not self._is_on_trial:
            self._wait_s = TRUSTED_S
        self._is_on_trial = False
        self._fit.observe(max(1.0, tokens), max(0.0, seconds))
        self.line = self._fit.line()
        self._due_s = now_s + self._wait_s
