"""One client request, from placement to its last byte, over as many workers as it takes."""

import functools
import string
import time
from urllib.parse import quote

from worker.protocol.errors import RequestError
from worker.protocol.http import REQUEST_ID
from worker.rendering.chat import RESPONSES

from ..fleet.member import RANK_HEADER
from ..placement.view import WorkerView
from .attempt import Attempt
from .connection import Request
from .continuation import Continuation
from .headers import Headers, end_to_end
from .intake import Parsed, priority_of
from .journal import Record
from .relay import Relay
from .services import Services
from .session_names import response_key
from .transport import Reply, UpstreamError

MAX_ATTEMPTS = 3
RETRIED_STATUSES = (500, 502, 503, 504)
_HEADER_SAFE = string.punctuation + " "


class Exchange:
    def __init__(self, services: Services, request: Request, parsed: Parsed, record: Record) -> None:
        self._services = services
        self._request = request
        self._parsed = parsed
        self._record = record
        self._route = services.fleet.route(parsed.model)
        self._continuation = Continuation(services, request, parsed) if parsed.resumable else None
        self.relay = Relay(request, parsed.hides_usage, self._continuation.transcript if self._continuation else None)
        self._tried: list[WorkerView] = []
        self._attempts_left = MAX_ATTEMPTS
        self._suspects: list[Attempt] = []  # they answered 5xx, which may be this request's own fault

    async def run(self) -> None:
        services, record = self._services, self._record
        priority = priority_of(self._request.headers)
        steering = self._route.steering if self._route else None
        services.retries.earn()
        try:
            while record.outcome == "running":
                queued_s = time.monotonic()
                try:
                    placed = await services.waiting.place(self._parsed.job, priority, self._candidates, steering)
                finally:
                    record.held_s += time.monotonic() - queued_s
                await self._try(Attempt(services, placed, self._parsed, record, self._route))
                if self.relay.begun and record.outcome == "running":
                    await self._resume()
        finally:
            self._settle_suspects(guilty=len(self._tried) == 1)

    def _candidates(self) -> list[WorkerView]:
        workers = self._services.fleet.candidates(self._parsed.model)
        if self._tried and not (workers := self._untried()):
            raise RequestError(f"the request failed on {len(self._tried)} worker(s)", status=502, code="worker_failed")
        if rank := self._request.headers.get(RANK_HEADER):
            workers = [each for each in workers if each.headers.get(RANK_HEADER, rank) == rank] or workers
        return self._services.placer.breakers.admitted(workers, time.monotonic())

    def _untried(self) -> list[WorkerView]:
        route = self._route
        ready = route.candidates(self._parsed.model) if route else [m.view for m in self._services.fleet.ready()]
        workers = [worker for worker in ready if worker not in self._tried]
        if route and route.role_of(self._tried[-1]) == "new":  # what fails there is retried on the proven pools
            return [worker for worker in workers if route.role_of(worker) != "new"] or workers
        return workers

    def _may_retry(self, reached: bool) -> bool:
        """A request that never reached its worker has added no load, so it costs nothing."""
        if not reached:
            return True
        self._attempts_left -= 1
        return bool(self._attempts_left and self._untried()) and self._services.retries.spend(time.monotonic())

    async def _try(self, attempt: Attempt) -> None:
        """Ends the request, raises, or returns for another attempt."""
        reply = None
        self._tried.append(attempt.worker)
        try:
            reply = await self._send(attempt)
            if reply.status >= 500:
                attempt.fail(f"HTTP {reply.status}")
                self._suspects.append(attempt)
            if reply.status in RETRIED_STATUSES and self._may_retry(reached=True):
                self._record.failed_on.append(attempt.worker.id)
            else:
                await self._deliver(attempt, reply)
        except UpstreamError as error:
            self._note_breakage(attempt, error)
        finally:
            if reply:
                reply.close()
            attempt.end()

    async def _send(self, attempt: Attempt) -> Reply:
        services, request, parsed, worker = self._services, self._request, self._parsed, attempt.worker
        headers, body = end_to_end(request.headers), parsed.edited_body or request.body
        attempt.begin(body)
        headers[REQUEST_ID] = self._record.id
        headers.update(worker.headers)
        if parsed.edited_body:
            headers.popall("Content-Encoding", None)
        if services.tenants.guarded:
            headers.popall("Authorization", None)
            headers.popall("x-api-key", None)
            if services.worker_api_key:
                headers["Authorization"] = f"Bearer {services.worker_api_key}"
        limits = services.transport.limits
        timeout_s = limits.first_token_timeout_s if parsed.job.traits.streamed else limits.reply_timeout_s
        return await services.transport.send(worker.url, request.method, request.target, headers, body, timeout_s)

    async def _deliver(self, attempt: Attempt, reply: Reply) -> None:
        record, relay, status = self._record, self.relay, reply.status
        if relay.begun and (status != 200 or reply.content_type != "text/event-stream"):
            raise _broken()
        record.status = status
        if status < 300:
            attempt.first_token()
            self._settle_suspects(guilty=True)
        if record.path == RESPONSES:
            relay.on_response_id = functools.partial(self._bind_response, attempt.worker)
        if not self._continuation:
            self._request.drop_body()
            self._parsed.edited_body = None
        try:
            await relay.deliver(reply, self._reply_headers(attempt, reply))
        finally:
            attempt.usage, attempt.output_tokens, attempt.paced = relay.usage, relay.output_tokens, not reply.was_paused
            if relay.complete or reply.ended:
                record.outcome = "served" if status < 400 else "refused" if status < 500 else "failed"

    def _note_breakage(self, attempt: Attempt, error: UpstreamError) -> None:
        record, begun = self._record, self.relay.begun
        attempt.fail(str(error))
        attempt.blame()
        record.outcome = "running"
        if error.unreachable:
            self._services.fleet.report_unreachable(attempt.worker, str(error))
        if begun and not (self._continuation and self.relay.transcript and self._continuation.possible):
            raise _broken()
        record.failed_on.append(attempt.worker.id)
        if not self._may_retry(reached=not error.unreachable):
            message = f"the request failed on {len(self._tried)} worker(s); on the last, {error.summary}"
            status, code = (504, "worker_timeout") if error.timed_out else (502, "worker_failed")
            raise _broken() if begun else RequestError(message, status=status, code=code)

    async def _resume(self) -> None:
        assert self._continuation is not None
        rest = await self._continuation.rest(self._tried[0])
        self._record.resumed += 1
        if isinstance(rest, Parsed):
            self._parsed = rest
        else:
            self.relay.finish(rest)
            self._record.outcome = "served"

    def _settle_suspects(self, *, guilty: bool) -> None:
        while self._suspects:
            attempt = self._suspects.pop()
            if guilty:
                attempt.blame()
            else:
                self._services.placer.breakers.dismiss(attempt.flight)

    def _bind_response(self, worker: WorkerView, response_id: str) -> None:
        key = response_key(self._parsed.caller.scope(response_id))
        self._services.placer.sessions.bind(key, worker.id, time.monotonic())
        self._services.placer.replicas.note_change(worker)

    def _reply_headers(self, attempt: Attempt, reply: Reply) -> Headers:
        headers, decision = end_to_end(reply.headers), attempt.decision
        if self._services.reply_headers:
            headers[REQUEST_ID] = self._record.id
            headers["x-warmroute-worker"] = _as_header(attempt.worker.id)
            headers["x-warmroute-reason"] = decision.reason
            headers["x-warmroute-predicted-tokens"] = str(decision.chosen.match.tokens)
        if self._parsed.set_cookie:
            headers.add("Set-Cookie", self._parsed.set_cookie)
        return headers


@functools.lru_cache(maxsize=16_384)
def _as_header(text: str) -> str:
    return quote(text, safe=_HEADER_SAFE)


def _broken() -> RequestError:
    return RequestError("the worker broke off its reply", status=502, code="worker_failed")
