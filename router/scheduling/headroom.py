"""What an engine's load reports say about its room. They overrule the router's own estimates."""

import math

from worker.protocol.feed import Load

BACKLOG_WORK = 12_288  # prefill that may be queued at a worker: enough to fill its next step, with some to spare
ENGINE_QUEUE_WORK = 32_768  # two of the largest steps that engines take by default


class Headroom:
    """The limits at which the router holds requests for one worker.

    Reports are up to a second or two old, so they cannot decide each request. They correct the limits instead: a wrong
    estimate then costs some order in the queue, and no throughput.
    """

    def __init__(self) -> None:
        self.reported = False  # whether the engine says that it has free KV and nothing waiting
        self._busy_requests = math.inf  # so many keep the engine busy, while it reports a lasting queue
        self.kv_share = 1.0  # the KV that the engine says is in use, as a share of the router's estimate
        self._had_queue = False
        self._least_prefills = 0  # so many may be unanswered, however long their prompts are
        self._held_at_prefills = 0  # the most that were unanswered when a request was held, since the last report

    def allows_requests(self, requests: int, mean_work: float) -> bool:
        """A request that ends in its first step never shows as running, so some prefill may always wait as well."""
        return requests < self._busy_requests or (requests - self._busy_requests) * mean_work < ENGINE_QUEUE_WORK

    def allows_backlog(self, work: float, prefills: int) -> bool:
        """Whether to send more to a worker that has yet to answer `prefills` prompts, with `work` left of them."""
        return work <= BACKLOG_WORK or prefills < self._least_prefills

    def note_backlog_hold(self, prefills: int) -> None:
        """A request was held since `allows_backlog` said no. The next report shows whether that was right."""
        if prefills != 1:  # one long prompt fills an engine's steps, though nothing is waiting there
            self._held_at_prefills = max(self._held_at_prefills, prefills, 1)

    def note_report(self, load: Load, used_tokens: int, estimated_tokens: int, requests: int) -> None:
        """The router estimates that `requests` take `estimated_tokens` of KV. The engine may not have seen them all."""
        self.reported = load.free_tokens > 0 and not load.waiting
        self.kv_share = 1.0
        self._busy_requests = math.inf
        if load.running and estimated_tokens > 0:
            running_tokens = estimated_tokens * min(1.0, load.running / max(1, requests))
            self.kv_share = min(1.0, used_tokens / running_tokens)
        if self.reported:
            # Requests were held for a queue that the engine does not have: it works on all of them at once.
            self._least_prefills = max(self._least_prefills, 2 * self._held_at_prefills)
        elif load.waiting:
            self._least_prefills //= 2
            if self._had_queue:  # and not just a burst that it is still taking in
                # One batch running and one waiting keep an engine busy, whatever its speed.
                self._busy_requests = 2 * load.running + 2
        self._held_at_prefills = 0
        self._had_queue = load.waiting > 0
