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

from ..fleet.control import CONTROL_FAULTS, Control, RefusedError, describe
from ..fleet.member import Member
from ..fleet.token_probes import NoTokensError, ask_tokens
from .answers import Answers
from .queries import Query

log = logging.getLogger("warmroute.gateway")

TIMEOUT_S = 10.0  # an answer that misses the budget still serves the conversation's next turn
MISSES_TO_STOP_WAITING = 2
MAX_CALLS_PER_WORKER = 32
_UNKNOWN_TOKEN = b"\xff" * TOKEN_BYTES


class EngineTokenizer:
    """Requests stop waiting for a worker that keeps missing the budget, until it answers one in time again."""

    def __init__(self, control: Control, budget_s: float) -> None:
        self._control = control
        self._budget_s = budget_s
        self._answers = Answers()
        self._calls: dict[bytes, asyncio.Task[bytes | None]] = {}
        self._open_calls: Counter[Member] = Counter()

    async def prompts(
        self, queries: list[Query], members: list[Member], credentials: Mapping[str, str]
    ) -> list[Prompt] | None:
        """`members` tokenize alike. With no answer in time, a conversation gets the tokens of its previous turn."""
        found = [self._answers.fresh(query.keys[-1], time.monotonic()) for query in queries]
        if None in found and members and self._budget_s:
            member = min(members, key=lambda each: (each.late_tokens > 0, self._open_calls[each], each.view.requests))
            lacking = [query for query, tokens in zip(queries, found, strict=True) if tokens is None]
            await self._wait(member, [self._call(member, query, credentials) for query in lacking])
            found = [self._answers.fresh(query.keys[-1], time.monotonic()) for query in queries]
        if all(found):
            return [Prompt(tokens) for tokens in found if tokens] or None
        earlier = self._answers.longest_prefix(queries[0].keys) if len(queries) == 1 else None
        return [_continued(earlier, queries[0])] if earlier else None

    def close(self) -> None:
        for call in self._calls.values():
            call.cancel()

    async def _wait(self, member: Member, calls: list[asyncio.Task[bytes | None] | None]) -> None:
        started = [call for call in calls if call]
        if not started or member.late_tokens >= MISSES_TO_STOP_WAITING:
            return
        with contextlib.suppress(TimeoutError):
            async with running_timeout(self._budget_s):
                await asyncio.wait(started)
                return
        _note_miss(member, f"it takes over the --tokenize-budget-s of {self._budget_s:g}")

    def _call(self, member: Member, query: Query, credentials: Mapping[str, str]) -> asyncio.Task[bytes | None] | None:
        """Equal prompts share one call."""
        key = query.keys[-1]
        if key not in self._calls and self._open_calls[member] < MAX_CALLS_PER_WORKER:
            self._open_calls[member] += 1
            self._calls[key] = asyncio.create_task(self._ask(member, query, credentials))
        return self._calls.get(key)

    async def _ask(self, member: Member, query: Query, credentials: Mapping[str, str]) -> bytes | None:
        started_s = time.monotonic()
        try:
            tokens = await ask_tokens(self._control, member, query.body, TIMEOUT_S, credentials)
        except (*CONTROL_FAULTS, RefusedError, NoTokensError) as error:
            # A refusal may quote the prompt, and a 400 is the request's own fault.
            if not isinstance(error, RefusedError):
                _note_miss(member, describe(error))
            elif error.status not in (400, 422):
                _note_miss(member, f"it answers {error.status}")
            return None
        finally:
            del self._calls[query.keys[-1]]
            self._open_calls -= Counter([member])
        if time.monotonic() - started_s <= self._budget_s:
            member.late_tokens = 0
        self._answers.remember(query.keys[-1], tokens, time.monotonic())
        return tokens


def _note_miss(member: Member, reason: str) -> None:
    member.late_tokens += 1
    if member.late_tokens == MISSES_TO_STOP_WAITING:
        effect = "requests are matched on their earlier turns or their text until it answers in time"
        log.warning("/tokenize on %s fails (%s), so %s", member.view.id, reason, effect)


def _continued(earlier: bytes, query: Query) -> Prompt:
    """The rest stands for the new messages: of about their length, and equal only for an equal prompt."""
    rest_tokens = max(0, (len(query.body) - len(earlier)) // TOKEN_BYTES)
    return Prompt(earlier, _UNKNOWN_TOKEN + query.keys[-1] + _UNKNOWN_TOKEN * rest_tokens)
