"""Finds out whether each worker obeys `cache_salt` on a route, before tenants who must be kept apart use it there.

Some engines drop the salt on some routes without a word, and then one tenant's prefix is another's hit.
"""

import asyncio
import logging
import secrets
import time
from typing import Any

from worker.engines.transfers import TRANSFERS
from worker.net.shortage import is_own_shortage
from worker.protocol.stream_events import Usage
from worker.rendering.chat import COMPLETIONS, GENERATE, GENERATE_TOKENS, RESPONSES

from ..scheduling.worker_view import WorkerView
from .control import CONTROL_FAULTS, Control, RefusedError, describe
from .fleet import Fleet
from .member import Member

log = logging.getLogger("warmroute.fleet")

TIMEOUT_S = 120.0
RETRY_S = 1.0
STRAGGLER_S = 2.0  # once one worker has passed, the first requests wait this long for the others
SPARE_WORDS = 64
_NOT_SERVED = (400, 404, 405, 413, 415, 422, 501)
_TOKEN_IDS = range(100, 200)  # in every vocabulary
_WORDS = "red blue green white black stone river cloud bread horse chair light".split()


class SaltChecks:
    """Checks a worker when a tenant first needs it on a route, and again after it has restarted."""

    def __init__(self, fleet: Fleet, control: Control) -> None:
        self._fleet = fleet
        self._control = control
        self._running: dict[tuple[WorkerView, str], asyncio.Task[None]] = {}
        self._failed_s: dict[tuple[WorkerView, str], float] = {}

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()

    async def prepare(self, model: str | None, path: str) -> None:
        """Starts the checks that are missing. It waits only while no worker of some role has passed."""
        prefillers = self._fleet.prefillers(model)
        roles = [self._fleet.candidates(model), *([prefillers.workers] if prefillers and prefillers.workers else ())]
        if all(path in worker.obeys_salt for workers in roles for worker in workers):
            return
        started = [self._start(member, path) for member in self._fleet.ready(model)]
        pending = {task for task in started if task}
        waited = False
        while pending and not all(any(worker.obeys_salt.get(path) for worker in workers) for workers in roles):
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            waited = True
        if pending and waited:
            await asyncio.wait(pending, timeout=STRAGGLER_S)

    def _start(self, member: Member, path: str) -> asyncio.Task[None] | None:
        key = member.view, path
        if member.profile.obeys_salt:
            member.note_salt_check(path, obeys=True)
        if path in member.view.obeys_salt or time.monotonic() - self._failed_s.get(key, -RETRY_S) < RETRY_S:
            return None
        if key not in self._running:
            self._running[key] = asyncio.create_task(self._check(member, path))
        return self._running[key]

    async def _check(self, member: Member, path: str) -> None:
        view = member.view
        try:
            obeys = await self._obeys(member, path)
            member.note_salt_check(path, obeys)
            self._failed_s.pop((view, path), None)
            if not obeys:
                log.warning("worker %s ignores cache_salt on %s, so it gets no tenant's requests there", view.id, path)
                if any(other.view.obeys_salt.get(path) for other in self._fleet.ready(member.pool.model or None)):
                    self._fleet.note_fault(member, f"it ignores cache_salt on {path}")
        except (*CONTROL_FAULTS, RefusedError) as error:
            if is_own_shortage(error):
                return
            problem = f"the check of cache_salt on {path} failed: {describe(error)}"
            log.warning("worker %s: %s", view.id, problem)
            if (view, path) in self._failed_s:
                self._fleet.note_fault(member, problem)
            members = {each.view for each in self._fleet.members.values()}
            self._failed_s = {key: at_s for key, at_s in self._failed_s.items() if key[0] in members}
            self._failed_s[view, path] = time.monotonic()
        finally:
            del self._running[view, path]

    async def _obeys(self, member: Member, path: str) -> bool:
        """Sends one new prompt with two salts. The second must hit no more than the first."""
        body = _new_request(member, path)
        salt = secrets.token_hex(8)
        try:
            first_tokens = await self._cached_tokens(member, path, body | {"cache_salt": salt})
            if await self._cached_tokens(member, path, body | {"cache_salt": secrets.token_hex(8)}) > first_tokens:
                return False
        except RefusedError as error:
            if error.status in _NOT_SERVED:
                return True
            raise
        if path not in member.profile.once_unsalted_paths:
            return True
        counts_hits = await self._cached_tokens(member, path, body | {"cache_salt": salt}) > first_tokens
        return counts_hits or await self._knows_the_field(member, path, body)

    async def _knows_the_field(self, member: Member, path: str, body: dict[str, Any]) -> bool:
        """For an engine that reports no hits. It refuses a salt of the wrong type only if it reads the salt."""
        try:
            await self._cached_tokens(member, path, body | {"cache_salt": {"not": "text"}})
        except RefusedError as error:
            if error.status in (400, 422):
                return True
            raise
        return False

    async def _cached_tokens(self, member: Member, path: str, body: dict[str, Any]) -> int:
        usage = Usage()
        url = member.url + path
        usage.read(await self._control.call("POST", url, timeout_s=TIMEOUT_S, body=body, headers=member.view.headers))
        return usage.cached_tokens or 0


def _new_request(member: Member, path: str) -> dict[str, Any]:
    """A random prompt that is long enough for a hit, even on an engine that computes a hit's last block again."""
    kv_cache = member.view.kv_cache
    words = (2 + kv_cache.usable.dropped_blocks) * kv_cache.block_size + SPARE_WORDS
    text = " ".join([secrets.token_hex(8), *(secrets.choice(_WORDS) for _ in range(words))])
    body: dict[str, Any] = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    if path == COMPLETIONS:
        body = {"prompt": text, "max_tokens": 1}
    elif path == GENERATE:
        body = {"text": text, "sampling_params": {"max_new_tokens": 1}}
    elif path == GENERATE_TOKENS:
        body = {"token_ids": [secrets.choice(_TOKEN_IDS) for _ in range(words)], "sampling_params": {"max_tokens": 1}}
    elif path == RESPONSES:
        body = {"input": text, "max_output_tokens": 16, "store": False}  # the least that OpenAI allows
    if transfer := TRANSFERS.get(member.view.peering.transfer or ""):
        body |= transfer.probe_members
    model = member.base_model or member.pool.model
    return body | {"model": model} if model else body
