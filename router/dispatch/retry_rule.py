"""Whether a request goes to another worker after an attempt that failed."""

from ..scheduling.breakers import Breakers
from ..scheduling.retries import RetryBudget
from ..scheduling.worker_view import WorkerView
from .attempt import Attempt
from .outcomes import RETRIED, Outcome

MAX_ATTEMPTS = 3


class RetryRule:
    """One request's retries. An attempt that has cost its worker nothing is free of the limit and of the budget."""

    def __init__(self, budget: RetryBudget, breakers: Breakers) -> None:
        self.was_denied = False  # by the budget
        self._budget = budget
        self._breakers = breakers
        self._counted_attempts = 0

    def allows(self, last: Attempt, untried: list[WorkerView], now_s: float) -> bool:
        facts, stored = last.facts, last.tokenized.traits.stored
        assert facts is not None, "the last attempt must have ended"
        if last.outcome not in RETRIED:
            return False
        if facts.breakage and facts.breakage.unreachable:
            return True
        was_turned_away = facts.status is not None and 400 <= facts.status < 500
        if not untried or (stored.starts_job and not was_turned_away):
            return False
        if facts.status == 404 and stored.named:  # the router has forgotten which worker has that id
            return True
        if last.outcome is Outcome.BUSY and self._breakers.open_to_requests(untried, now_s):
            return True
        self._counted_attempts += 1
        if self._counted_attempts >= MAX_ATTEMPTS:
            return False
        if was_turned_away and last.outcome is Outcome.DOUBTFUL:  # or a wrong key could use up everyone's retries
            return True
        self.was_denied = not self._budget.spend(now_s)
        return not self.was_denied
