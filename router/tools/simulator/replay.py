"""Sends a trace to a live endpoint. A request leaves on time, unless it waits for the last reply of its session."""

import asyncio
import io
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from worker.protocol.errors import SetupError
from worker.protocol.stream_events import DONE, MAX_EVENT_BYTES, EventCutter, Usage, data_lines

from .prompts import Prompts
from .results import Run, Served, session_turns
from .trace import Trace
from .turns import ABANDONED, Turns

WORKER_HEADER = "x-warmroute-worker"
UNNAMED_WORKER = "unnamed"
LISTING_TIMEOUT_S = 10.0
KEEPALIVE_S = 2.0  # shorter than servers', so that no request is sent on a connection as it closes
MESSAGE_BYTES = 300


class Endpoint(Struct, frozen=True):
    """The server to replay against, and the form of the requests."""

    url: str
    model: str | None = None
    api_key: str = ""
    chat: bool = False
    token_ids: bool = False
    ignore_eos: bool = True
    timeout_s: float = 600.0


class _Choice(Struct):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_token(self) -> bool:
        """A chat stream may open with a role, before any token is computed."""
        if self.delta is None or self.finish_reason:
            return True
        return any(value for name, value in self.delta.items() if name != "role")


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None


class _Model(Struct):
    id: str


class _Listing(Struct):
    data: list[_Model]


class ReplyError(Exception):
    """A reply is not a whole stream. The arguments are a cause to count it under, and a message."""


class Replay:
    """One run of `warmroute replay`."""

    def __init__(self, trace: Trace, prompts: Prompts, endpoint: Endpoint, speed: float) -> None:
        self.lag_s = 0.0  # the longest that a request was sent after its time
        self.first_errors: dict[str, str] = {}
        self._trace = trace
        self._prompts = prompts
        self._endpoint = endpoint
        self._turns = Turns(trace, speed)
        self._start_s = 0.0
        self._served: list[Served] = []
        self._failures: Counter[str] = Counter()

    async def run(self, stop: asyncio.Event, on_end: Callable[[], None] = lambda: None) -> None:
        """When `stop` is set, it keeps what has ended and gives up the rest."""
        playing = asyncio.create_task(self._play(on_end))
        stopping = asyncio.create_task(stop.wait())
        await asyncio.wait([playing, stopping], return_when=asyncio.FIRST_COMPLETED)
        playing.cancel()
        stopping.cancel()
        await asyncio.wait([playing])
        if not playing.cancelled():
            playing.result()
            return
        unfinished = len(self._trace.requests) - len(self._served) - self._failures.total()
        if unfinished:
            self._failures["interrupted"] = unfinished

    def result(self) -> Run:
        worker_ids = sorted({each.worker_id for each in self._served})
        return Run(self._served, dict(self._failures), worker_ids, None, session_turns(self._trace))

    async def _play(self, on_end: Callable[[], None]) -> None:
        endpoint = self._endpoint
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(total=endpoint.timeout_s),
            headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {},
            cookie_jar=aiohttp.DummyCookieJar(),  # a session cookie would tie the whole trace to one worker
        ) as session:
            model = await self._model(session)
            async with asyncio.TaskGroup() as tasks:
                self._start_s = time.monotonic()
                for index, arrival_s in self._turns.timed():
                    body = self._body(index, model)
                    due_s = await self._wait_until(self._start_s + arrival_s)
                    tasks.create_task(self._converse(session, model, index, body, due_s, on_end))

    async def _wait_until(self, due_s: float) -> float:
        """Returns the time from which the request is timed."""
        await asyncio.sleep(due_s - time.monotonic())
        now_s = time.monotonic()
        self.lag_s = max(self.lag_s, now_s - due_s)
        return min(now_s, due_s)  # a timer may fire a little early

    async def _converse(
        self,
        session: aiohttp.ClientSession,
        model: str,
        index: int,
        body: bytes,
        due_s: float,
        on_end: Callable[[], None],
    ) -> None:
        """Sends a request, and then each turn that follows from it."""
        while await self._call(session, index, body, due_s):
            replied_s = time.monotonic()
            on_end()
            following = self._turns.after(index)
            if following is None:
                return
            index, pause_s = following
            body = self._body(index, model)
            due_s = await self._wait_until(replied_s + pause_s)
        abandoned = self._turns.abandoned_by(index)
        self._failures += Counter({ABANDONED: abandoned})
        for _ in range(1 + abandoned):
            on_end()

    async def _model(self, session: aiohttp.ClientSession) -> str:
        """The model to ask for. This also finds out, before the run, whether the endpoint answers."""
        url = self._endpoint.url
        timeout = aiohttp.ClientTimeout(total=LISTING_TIMEOUT_S)
        try:
            async with session.get(f"{url}/v1/models", timeout=timeout, allow_redirects=False) as reply:
                if reply.status == 401:
                    raise SetupError(f"{url} answers 401: check --api-key")
                names = [model.id for model in msgspec.json.decode(await reply.read(), type=_Listing).data]
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = " ".join(str(error).split()) or "no answer"
            raise SetupError(f"cannot reach {url} ({reason}): start a server there, or give another URL") from None
        except (ValueError, RecursionError):
            names = []
        if not self._endpoint.model and len(set(names)) != 1:
            raise SetupError(f"{url} lists {', '.join(map(repr, names[:8])) or 'no models'}: name one with --model")
        return self._endpoint.model or names[0]

    def _body(self, index: int, model: str) -> bytes:
        endpoint = self._endpoint
        request = self._trace.requests[index]
        prompt = self._prompts.token_ids(request, index) if endpoint.token_ids else self._prompts.text(request, index)
        body: dict[str, object] = {"model": model, "max_tokens": request.output_tokens, "temperature": 0}
        body |= {"messages": [{"role": "user", "content": prompt}]} if endpoint.chat else {"prompt": prompt}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if endpoint.ignore_eos:
            body["ignore_eos"] = True
        return msgspec.json.encode(body)

    async def _call(self, session: aiohttp.ClientSession, index: int, body: bytes, due_s: float) -> bool:
        """Whether the request completed."""
        request = self._trace.requests[index]
        url = self._endpoint.url + ("/v1/chat/completions" if self._endpoint.chat else "/v1/completions")
        payload = aiohttp.BytesIOPayload(io.BytesIO(body), content_type="application/json", disposition=None)
        try:
            async with session.post(url, data=payload, allow_redirects=False) as reply:
                first_token_s, usage = await read_stream(reply)
        except ReplyError as error:
            self._fail(*error.args)
        except TimeoutError:
            self._fail("timeout", f"not finished within {self._endpoint.timeout_s:g} s")
        except aiohttp.ClientConnectorError as error:
            self._fail("no_connection", str(error))
        except aiohttp.ClientError as error:
            self._fail("broken_stream", str(error))
        else:
            prompt_tokens = usage.prompt_tokens or request.prompt_tokens
            served = Served(
                arrival_s=due_s - self._start_s,
                ttft_s=first_token_s - due_s,
                latency_s=time.monotonic() - due_s,
                prompt_tokens=prompt_tokens,
                cached_tokens=None if usage.cached_tokens is None else min(usage.cached_tokens, prompt_tokens),
                worker_id=reply.headers.get(WORKER_HEADER, UNNAMED_WORKER),
                output_tokens=usage.output_tokens or 0,
                session=request.session,
            )
            self._served.append(served)
            return True
        return False

    def _fail(self, cause: str, message: str) -> None:
        self._failures[cause] += 1
        self.first_errors.setdefault(cause, message)


async def read_stream(reply: aiohttp.ClientResponse) -> tuple[float, Usage]:
    """Reads a stream to its end. Returns the monotonic time of its first token, and its usage. Raises ReplyError."""
    if reply.status != 200:
        raise ReplyError(f"http_{reply.status}", _excerpt(await reply.content.read(MESSAGE_BYTES)) or "no body")
    usage = Usage()
    first_token_s = None
    finished = False
    async for data in _event_data(reply.content):
        if data == DONE:
            finished = True
            continue
        try:
            event = msgspec.json.decode(data, type=_Event)
        except (ValueError, RecursionError):
            raise ReplyError("bad_reply", "an event is not OpenAI's JSON") from None
        if event.error:
            raise ReplyError("error_event", _excerpt(data))
        for choice in event.choices or ():
            if choice.finish_reason:
                finished = True
            if first_token_s is None and choice.has_token:
                first_token_s = time.monotonic()
        if event.usage:
            usage.read(data)
    if first_token_s is None:
        raise ReplyError("bad_reply", f"a reply of type {reply.content_type} streamed no token")
    if not finished:
        raise ReplyError("broken_stream", "the stream ended with neither a finish reason nor [DONE]")
    return first_token_s, usage


async def _event_data(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    cutter = EventCutter()
    async for chunk in content.iter_any():
        events = cutter.feed(chunk)
        if cutter.overflowed:
            raise ReplyError("bad_reply", f"an event is over the limit of {MAX_EVENT_BYTES} bytes")
        for data in data_lines(events):
            yield data
    for data in data_lines(cutter.finish()):
        yield data


def _excerpt(data: bytes) -> str:
    return data[:MESSAGE_BYTES].decode(errors="replace").strip()
