"""Gets a request's tokens from an engine's `/tokenize`, within a time budget."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Mapping

from worker.net.timeouts import running_timeout
from worker.protocol.hashing import TOKEN_BYTES
from worker.rendering.renderer import Prompt

from ..fleet.catalog import Address
from ..fleet.control import CONTROL_FAULTS, Control, RefusedError, describe
from ..fleet.token_probes import NoTokensError, ask_tokens
from .answers import Answers
from .queries import Query

log = logging.getLogger("warmroute.gateway")

TIMEOUT_S = 10.0  # an answer that misses the budget still serves the conversation's next turn
MISSES_TO_STOP_WAITING = 2
MAX_CALLS_PER_WORKER = 32
KEPT_WORKERS = 16_384
_UNKNOWN_TOKEN = b"\xff" * TOKEN_BYTES


class EngineTokenizer:
    """Tokenizes through the workers, where the router has no tokenizer or template that agrees with theirs.

    After a worker has missed the budget twice in a row, requests stop waiting for it until it answers in time again.
    """

    def __init__(self, control: Control, budget_s: float) -> None:
        self._control = control
        self._budget_s = budget_s
        self._answers = Answers()
        self._calls: dict[bytes, asyncio.Task[bytes | None]] = {}
        self._open_calls: Counter[Address] = Counter()
        self._rotation = 0
        self.misses: Counter[Address] = Counter()  # calls in a row that failed or missed the budget

    async def prompts(
        self, queries: list[Query], workers: list[Address], credentials: Mapping[str, str]
    ) -> list[Prompt] | None:
        """`workers` tokenize alike. With no answer in time, a conversation gets the tokens of its previous turn."""
        found = [self._answers.fresh(query.keys[-1], time.monotonic()) for query in queries]
        if None in found and workers and self._budget_s:
            worker = self._least_busy(workers)
            lacking = [query for query, tokens in zip(queries, found, strict=True) if tokens is None]
            await self._wait(worker, [self._call(worker, query, credentials) for query in lacking])
            found = [self._answers.fresh(query.keys[-1], time.monotonic()) for query in queries]
        if all(found):
            return [Prompt(tokens) for tokens in found if tokens] or None
        earlier = self._answers.longest_prefix(queries[0].keys) if len(queries) == 1 else None
        return [_continued(earlier, queries[0])] if earlier else None

    def close(self) -> None:
        for call in self._calls.values():
            call.cancel()

    def _least_busy(self, workers: list[Address]) -> Address:
        """Prefers workers that answer in time. Ties go round robin."""
        self._rotation = (self._rotation + 1) % len(workers)
        rotated = workers[self._rotation :] + workers[: self._rotation]
        return min(rotated, key=lambda each: (each in self.misses, self._open_calls[each]))

    async def _wait(self, worker: Address, calls: list[asyncio.Task[bytes | None] | None]) -> None:
        started = [call for call in calls if call]
        if not started or self.misses[worker] >= MISSES_TO_STOP_WAITING:
            return
        with contextlib.suppress(TimeoutError):
            async with running_timeout(self._budget_s):
                await asyncio.wait(started)
                return
        self._note_miss(worker, f"it takes over the --tokenize-budget-s of {self._budget_s:g}")

    def _call(self, worker: Address, query: Query, credentials: Mapping[str, str]) -> asyncio.Task[bytes | None] | None:
        """Equal prompts share one call."""
        key = query.keys[-1]
        if key not in self._calls and self._open_calls[worker] < MAX_CALLS_PER_WORKER:
            self._open_calls[worker] += 1
            self._calls[key] = asyncio.create_task(self._ask(worker, query, credentials))
        return self._calls.get(key)

    async def _ask(self, worker: Address, query: Query, credentials: Mapping[str, str]) -> bytes | None:
        started_s = time.monotonic()
        try:
            tokens = await ask_tokens(self._control, worker.url, query.body, TIMEOUT_S, credentials)
        except (*CONTROL_FAULTS, RefusedError, NoTokensError) as error:
            # A refusal may quote the prompt, and a 400 is the request's own fault.
            if not isinstance(error, RefusedError):
                self._note_miss(worker, describe(error))
            elif error.status not in (400, 422):
                self._note_miss(worker, f"it answers {error.status}")
            return None
        finally:
            del self._calls[query.keys[-1]]
            self._open_calls -= Counter([worker])
        if time.monotonic() - started_s <= self._budget_s:
            self.misses.pop(worker, None)
        self._answers.remember(query.keys[-1], tokens, time.monotonic())
        return tokens

    def _note_miss(self, worker: Address, reason: str) -> None:
        if len(self.misses) >= KEPT_WORKERS:
            del self.misses[next(iter(self.misses))]
        self.misses[worker] += 1
        if self.misses[worker] == MISSES_TO_STOP_WAITING:
            effect = "requests are matched on their earlier turns or their text until it answers in time"
            log.warning("/tokenize on %s fails (%s), so %s", worker.worker_id, reason, effect)


def _continued(earlier: bytes, query: Query) -> Prompt:
    """The previous turn's tokens, then filler of about the new messages' length that only an equal prompt shares."""
    rest_tokens = max(0, (len(query.body) - len(earlier)) // TOKEN_BYTES)
    return Prompt(earlier, _UNKNOWN_TOKEN + query.keys[-1] + _UNKNOWN_TOKEN * rest_tokens)
