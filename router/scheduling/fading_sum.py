"""How much of something has happened lately."""

import math

_LN_2 = math.log(2)


class FadingSum:
    """A sum in which each amount counts half after `half_life_s`, a quarter after twice that, and so on."""

    __slots__ = ("_at_s", "_half_life_s", "_total")

    def __init__(self, half_life_s: float) -> None:
        self._half_life_s = half_life_s
        self._total = 0.0
        self._at_s = 0.0

    def at(self, now_s: float) -> float:
        return self._total * math.exp2((self._at_s - now_s) / self._half_life_s) if now_s > self._at_s else self._total

    def per_s(self, now_s: float) -> float:
        """The steady rate that would give this sum."""
        return self.at(now_s) * _LN_2 / self._half_life_s

    def add(self, amount: float, now_s: float) -> None:
        self._total = self.at(now_s) + amount
        self._at_s = now_s

    def clear(self) -> None:
        self._total = 0.0
