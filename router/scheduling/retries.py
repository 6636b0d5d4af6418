"""One budget for all retries, so that they cannot multiply the load on a fleet that is failing."""

SHARE = 0.2  # of the requests
PER_S = 5.0  # beside that, for a quiet fleet
SAVED = 200.0  # at most: about what one worker has in flight when it dies


class RetryBudget:
    """A token bucket that each request adds to, and each retry takes one from."""

    def __init__(self) -> None:
        self.denied = 0
        self._left = SAVED
        self._at_s = 0.0

    def earn(self) -> None:
        self._left = min(SAVED, self._left + SHARE)

    def spend(self, now_s: float) -> bool:
        self._left = min(SAVED, self._left + PER_S * (now_s - self._at_s))
        self._at_s = now_s
        if self._left < 1:
            self.denied += 1
            return False
        self._left -= 1
        return True
