"""Seeded clients that send conversations through a router, and note each prediction beside the engine's count."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.live.conversations import BY_ROUTE, ROUTES
from tests.live.replies import read_reply


class Outcome(NamedTuple):
    path: str
    body: dict
    worker: str
    reason: str
    predicted_tokens: int
    prompt_tokens: int  # the engine's count, as is `cached_tokens`
    cached_tokens: int


class Client:
    """Keeps a fixed number of conversations open. One that ends gives its place to a new one on the same route."""

    def __init__(self, seed, open_conversations=16, *, thinks=True):
        self._rng = random.Random(seed)
        self._thinks = thinks
        self._place = 0
        self._open = [self._begin(ROUTES[n % len(ROUTES)]) for n in range(open_conversations)]

    def send(self, router, requests):
        """One request at a time, each as soon as the last has ended: nothing waits for the feeds."""
        return [self._send_turn(router, self._next_conversation()) for _ in range(requests)]

    def _begin(self, path):
        return BY_ROUTE[path](self._rng, self._thinks)

    def _next_conversation(self):
        """Never the last one again: a block that ends in its answer may not have come through the feed yet."""
        self._place = (self._place + self._rng.randrange(1, len(self._open))) % len(self._open)
        if not self._open[self._place].turns_left:
            self._open[self._place] = self._begin(self._open[self._place].path)
        return self._open[self._place]

    def _send_turn(self, router, conversation):
        path, body = conversation.path, conversation.body()
        response = router.post(path, body)
        reply = read_reply(path, response)
        conversation.advance(reply)
        worker, reason = response.headers["x-warmroute-worker"], response.headers["x-warmroute-reason"]
        predicted_tokens = int(response.headers["x-warmroute-predicted-tokens"])
        return Outcome(path, body, worker, reason, predicted_tokens, reply.prompt_tokens, reply.cached_tokens)


def send_concurrently(clients, router, requests_each):
    with ThreadPoolExecutor(len(clients)) as threads:
        sent = threads.map(lambda client: client.send(router, requests_each), clients)
        return [outcome for outcomes in sent for outcome in outcomes]
