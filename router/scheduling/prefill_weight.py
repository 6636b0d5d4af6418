"""How many seconds of waiting are worth one second of prefill. It is learned from how much of the traffic is reused.

A prefill delays the requests behind it, and evicts blocks. Where nearly every block is wanted again, as with agents,
each eviction is another prefill, so a long wait for a hit pays. Where few are, as with chats, it does not.
"""

LOWEST_WEIGHT = 2.5
HIGHEST_WEIGHT = 20.0
REUSE_POWER = 3
AVERAGED_REQUESTS = 512
PRIOR_REQUESTS = 64  # that count as wholly reused, since a fleet's first prompts are all new whatever follows


class PrefillWeight:
    """Evicted blocks count as reused, so that it depends on the traffic, and not on how well that was placed."""

    def __init__(self) -> None:
        self.value = HIGHEST_WEIGHT
        self._requests = PRIOR_REQUESTS
        self._tokens = 0.0  # the mean of a request, as is the next
        self._reused_tokens = 0.0

    def observe(self, tokens: int, reused_tokens: int) -> None:
        if not tokens:
            return
        if not self._tokens:
            self._tokens = self._reused_tokens = tokens
        self._requests = min(self._requests + 1, AVERAGED_REQUESTS)
        self._tokens += (tokens - self._tokens) / self._requests
        self._reused_tokens += (reused_tokens - self._reused_tokens) / self._requests
        reuse = min(1.0, self._reused_tokens / self._tokens)
        self.value = LOWEST_WEIGHT + (HIGHEST_WEIGHT - LOWEST_WEIGHT) * reuse**REUSE_POWER
