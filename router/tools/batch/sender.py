"""Sends a batch's rows to a router, and writes each result as it comes."""

import asyncio
import contextlib
import io
import random
import ssl
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct
from yarl import URL

from worker.net.http import REQUEST_ID
from worker.net.proxies import proxy_for
from worker.protocol.errors import SetupError
from worker.protocol.stream_events import Usage

from ...fleet.control import RefusedError, describe
from ...prompts.traits import PRIORITY
from ...proxy.http.headers import Headers
from ...proxy.reply_headers import HELD_S, WEIGHTS_VERSION, retry_after_s
from ..simulator.replay import KEEPALIVE_S
from .output import Output
from .rows import INVALID_ROW, Row
from .window import Window

TRIES = 4  # for a row that fails; one that is only turned away is tried for as long as the batch gets anywhere
FIRST_WAIT_S, LONGEST_WAIT_S = 0.25, 30.0
_TURNED_AWAY = (429, 503)


class Target(Struct, frozen=True):
    url: str
    api_key: str
    trust: ssl.SSLContext
    most_requests: int
    timeout_s: float  # for one reply, and for the router to serve anything at all


class _Answer(Struct):
    status: int
    headers: Headers
    body: bytes


class Sender:
    """`counts` has `served`, `failed`, `prompt_tokens` and `cached_tokens`."""

    def __init__(self, target: Target, output: Output, on_end: Callable[[], None]) -> None:
        self.counts: Counter[str] = Counter()
        self.first_failure: str | None = None
        self._target = target
        self._output = output
        self._on_end = on_end
        self._window = Window(target.most_requests)
        self._has_room = asyncio.Event()
        self._progress_s = time.monotonic()
        self._proxy = proxy_for(target.url)

    async def run(self, rows: Iterable[Row]) -> None:
        """Raises SetupError if the router cannot be used. The rows without a result are then left for the next run."""
        target = self._target
        headers = {PRIORITY: "batch", "Content-Type": "application/json"}
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_S, ssl=target.trust),
            timeout=aiohttp.ClientTimeout(total=target.timeout_s),
            headers=headers | ({"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as session:
            await self._check_router(session)
            async with asyncio.TaskGroup() as tasks:
                for row in rows:
                    if row.problem:
                        self._finish(row, None, INVALID_ROW, row.problem)
                        continue
                    while not self._window.has_room:
                        self._has_room.clear()
                        await self._has_room.wait()
                    self._window.count(1, len(row.body))
                    tasks.create_task(self._run_row(session, row))

    async def _check_router(self, session: aiohttp.ClientSession) -> None:
        """Or a wrong URL would give every row a result of 404."""
        url = self._target.url
        try:
            async with session.get(f"{url}/v1/models", proxy=self._proxy, allow_redirects=False) as reply:
                if reply.status == 401:
                    raise SetupError(f"{url} answers 401: check --api-key")
                if reply.status not in (200, *_TURNED_AWAY):
                    raise SetupError(f"{url}/v1/models answers {reply.status}: give a router's inference port as --url")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(f"cannot reach {url} ({describe(error)}): start a router, or set --url") from None

    async def _run_row(self, session: aiohttp.ClientSession, row: Row) -> None:
        wait_s, tries = FIRST_WAIT_S, 0
        while True:
            sent_s = time.monotonic()
            answer = None
            try:
                answer = await self._post(session, row)
                problem = str(RefusedError(answer.status, answer.body)) if answer.status >= 300 else ""
                is_turned_away = answer.status in _TURNED_AWAY
            except (aiohttp.ClientError, TimeoutError) as error:
                problem, is_turned_away = describe(error), isinstance(error, aiohttp.ClientConnectorError)
            if answer and answer.status == 401:
                raise SetupError(f"{self._target.url} answers 401: check --api-key")
            tries += not is_turned_away
            if is_turned_away:
                self._note_turned_away(sent_s, problem)
            elif tries >= TRIES or (answer and _is_final(answer)):
                break
            asked_s = retry_after_s(answer.headers) if answer else None
            await asyncio.sleep(min(max(asked_s or 0.0, wait_s), LONGEST_WAIT_S) * random.uniform(1, 1.5))
            wait_s *= 2
        self._window.count(-1, len(row.body))
        self._has_room.set()
        if answer:
            self._note_answer(answer, sent_s)
            self._finish(row, _response_of(answer), None, problem)
        else:
            self._finish(row, None, "no_reply", problem)

    async def _post(self, session: aiohttp.ClientSession, row: Row) -> _Answer:
        url = URL(self._target.url + row.url, encoded=True)
        payload = aiohttp.BytesIOPayload(io.BytesIO(row.body), content_type="application/json", disposition=None)
        async with session.post(url, data=payload, proxy=self._proxy, allow_redirects=False) as reply:
            return _Answer(reply.status, Headers(reply.headers), await reply.read())

    def _note_turned_away(self, sent_s: float, problem: str) -> None:
        now_s, timeout_s = time.monotonic(), self._target.timeout_s
        self._window.note_refusal(sent_s, now_s)
        if now_s - self._progress_s > timeout_s:
            raise SetupError(f"nothing was served for {timeout_s:g} s ({problem}); run the same command to go on")

    def _note_answer(self, answer: _Answer, sent_s: float) -> None:
        self._progress_s = time.monotonic()
        if answer.status >= 300:
            return
        held_s = 0.0
        with contextlib.suppress(ValueError):
            held_s = float(answer.headers.get(HELD_S, 0))
        self._window.note_reply(self._progress_s - sent_s, held_s)
        usage = Usage()
        usage.read(answer.body)
        self.counts.update(prompt_tokens=usage.prompt_tokens or 0, cached_tokens=usage.cached_tokens or 0)

    def _finish(self, row: Row, response: dict[str, Any] | None, code: str | None = None, problem: str = "") -> None:
        self._output.write(row, response, code, problem)
        self.counts["served" if response and response["status_code"] < 300 else "failed"] += 1
        if problem and not self.first_failure:
            self.first_failure = f"line {row.line}: {problem}"
        self._on_end()


def _is_final(answer: _Answer) -> bool:
    may_pass = answer.status == 408 or (answer.status >= 500 and answer.status != 501)
    return not may_pass or answer.headers.get("x-should-retry") == "false"


def _response_of(answer: _Answer) -> dict[str, Any]:
    try:
        body = msgspec.json.decode(answer.body)
    except (ValueError, RecursionError):
        body = answer.body.decode(errors="replace")
    response = {"status_code": answer.status, "request_id": answer.headers.get(REQUEST_ID), "body": body}
    version = answer.headers.get(WEIGHTS_VERSION)
    return response | {"weights_version": version} if version else response
