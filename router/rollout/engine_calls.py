"""Calls that go to every engine of a model at once: emptying the caches, and an operator's own call."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable

import msgspec
from msgspec import Struct

from worker.rendering.chat import COMPLETIONS

from ..fleet.control import CONTROL_FAULTS, Control, RefusedError, describe
from ..fleet.member import Member

RESET_TIMEOUT_S = 60.0
RESET_TRIES = 5  # vLLM refuses while it is still moving blocks
RETRY_S = 0.3
FEED_WAIT_S = 2.0

Failures = dict[str, str]  # why, by the engine's URL


class _Result(Struct):
    success: object = True
    message: object = None


class _DeclinedError(Exception):
    """The engine answered 200 with `success: false`."""


class EngineCalls:
    """Each engine is called once, however many ranks it has."""

    def __init__(self, control: Control) -> None:
        self._control = control

    async def call(self, members: Iterable[Member], path: str, body: object, timeout_s: float) -> Failures:
        return await _on_each(members, f"its {path}", lambda member: self._post(member, path, body, timeout_s))

    async def reset(self, members: list[Member]) -> Failures:
        """Returns once the feeds show it too, or have had a moment for that."""
        cached = {member: member.index.seq for member in members if member.index and member.index.blocks}
        failures = await _on_each(members, "the reset of its cache", self._reset)
        emptied = [member for member in cached if member.url not in failures]
        await asyncio.gather(*(self._nudge(member) for member in emptied if member.profile.announces_reset_late))
        until_s = time.monotonic() + FEED_WAIT_S
        while time.monotonic() < until_s and any(_lists_old_blocks(each, cached[each]) for each in emptied):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        return failures

    async def _reset(self, member: Member) -> None:
        profile = member.profile
        for tries_left in reversed(range(RESET_TRIES)):
            try:
                await self._post_to_first(member, profile.reset_paths)
                break
            except _DeclinedError:
                if not tries_left:
                    raise
                await asyncio.sleep(RETRY_S)
        for path in profile.further_reset_paths:
            await self._post_if_there(member, path)

    async def _post_to_first(self, member: Member, paths: Iterable[str]) -> None:
        for path in paths:
            if await self._post_if_there(member, path):
                return
        needs = member.profile.reset_needs
        raise RefusedError(404, b"", "it has no route for that" + (f"; start it with {needs}" if needs else ""))

    async def _post_if_there(self, member: Member, path: str) -> bool:
        try:
            await self._post(member, path, None, RESET_TIMEOUT_S)
        except RefusedError as error:
            if error.status not in (404, 405):
                raise
            return False
        return True

    async def _nudge(self, member: Member) -> None:
        """A prompt of one token, which leaves no block."""
        body = {"model": member.base_model, "prompt": [0], "max_tokens": 1}
        with contextlib.suppress(*CONTROL_FAULTS, RefusedError):
            url = member.url + COMPLETIONS
            await self._control.call("POST", url, timeout_s=FEED_WAIT_S, body=body, headers=member.view.headers)

    async def _post(self, member: Member, path: str, body: object, timeout_s: float) -> None:
        headers = self._control.admin_headers if member.profile.publishes_feed else None
        reply = await self._control.call("POST", member.url + path, timeout_s=timeout_s, body=body, headers=headers)
        try:
            result = msgspec.json.decode(reply, type=_Result)
        except (ValueError, RecursionError):
            return
        if result.success is False:
            raise _DeclinedError(str(result.message or "it answered with success: false")[:500])


async def _on_each(members: Iterable[Member], what: str, call: Callable[[Member], Awaitable[None]]) -> Failures:
    failures: Failures = {}

    async def attempt(member: Member) -> None:
        try:
            await call(member)
        except (*CONTROL_FAULTS, RefusedError, _DeclinedError) as error:
            failures[member.url] = f"{what} failed: {describe(error)}"

    await asyncio.gather(*map(attempt, {member.url: member for member in members}.values()))
    return failures


def _lists_old_blocks(member: Member, seq_before: int) -> bool:
    """Our worker's pins stay, and it publishes no change if it has nothing else."""
    index, kv_cache = member.index, member.view.kv_cache
    if index is None or not kv_cache.current or index.seq != seq_before:
        return False
    return index.blocks * kv_cache.block_size > member.view.reported.pinned_tokens
