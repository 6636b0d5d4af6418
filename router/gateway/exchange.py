"""One client request, from placement to its last byte, over as many workers as it takes."""

import functools
import time

from msgspec.structs import replace

from worker.protocol.errors import RequestError
from worker.protocol.http import REQUEST_ID

from ..fleet.member import RANK_HEADER
from ..fleet.salt_checks import obeying_salt
from ..placement.view import WorkerView
from .attempt import Attempt
from .connection import Request
from .continuation import Continuation
from .headers import Headers, end_to_end
from .intake import MATCHED_PATHS, Parsed, priority_of
from .journal import Record
from .relay import Relay
from .reply_headers import describe_placement, hide_placement, redirect_to_router
from .services import Services
from .stored import NO_USE
from .tenant_edits import drop_credentials, scoped_id
from .transport import Reply, UpstreamError

MAX_ATTEMPTS = 3
RETRIED_STATUSES = (500, 502, 503, 504)
NO_RETRY = {"x-should-retry": "false"}  # the makers' SDKs obey it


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
        self._home: str | None = None  # the id of the only worker that may have it
        self._salted_path: str | None = None  # on which its worker must obey the tenant's salt
        self._attempts_left = 1 if parsed.stored.starts_job else MAX_ATTEMPTS
        self._suspects: list[Attempt] = []  # they answered 5xx, which may be this request's own fault

    async def run(self) -> None:
        services, record = self._services, self._record
        priority = priority_of(self._request.headers)
        steering = self._route.steering if self._route else None
        if self._parsed.stored is not NO_USE or self._parsed.caller.isolated:
            await self._keep_tenants_apart()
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

    async def _keep_tenants_apart(self) -> None:
        services, parsed, path = self._services, self._parsed, self._request.path.rstrip("/")
        home = await services.owners.home_of(parsed.stored, parsed.caller)
        if parsed.caller.tenant:
            self._home = home
        elif parsed.stored.named and home is None:  # a guess at its worker must not stick
            for job in (parsed.job, *parsed.job.variants.values()):
                job.traits = replace(job.traits, session=None, strict=False)
        if services.tenants.keeps_several_apart and path in MATCHED_PATHS and self._request.method == "POST":
            self._salted_path = path
            await services.salt_checks.prepare(parsed.model, path)

    def _allowed(self, workers: list[WorkerView]) -> list[WorkerView]:
        """Another worker might have something of the same id that is not this tenant's."""
        if self._home:
            workers = [worker for worker in workers if worker.id == self._home]
        return workers

    def _candidates(self) -> list[WorkerView]:
        workers = self._allowed(self._services.fleet.candidates(self._parsed.model))
        if not workers:
            raise self._homeless()
        if self._salted_path:
            workers = obeying_salt(workers, self._salted_path)
        if self._tried and not (workers := self._untried()):
            raise RequestError(f"the request failed on {len(self._tried)} worker(s)", status=502, code="worker_failed")
        if rank := self._request.headers.get(RANK_HEADER):
            workers = [each for each in workers if each.headers.get(RANK_HEADER, rank) == rank] or workers
        return self._services.placer.breakers.admitted(workers, time.monotonic())

    def _homeless(self) -> RequestError:
        member = next((each for each in self._services.fleet.members.values() if each.view.id == self._home), None)
        if member is None or member.usable:
            message = "no worker of this model has anything stored with that id any more"
            return RequestError(message, status=404, code="not_found")
        message = "the worker that has stored this is not taking requests now"
        return RequestError(message, status=503, code="no_worker", headers={"Retry-After": "1"})

    def _untried(self) -> list[WorkerView]:
        route = self._route
        ready = route.candidates(self._parsed.model) if route else [m.view for m in self._services.fleet.ready()]
        workers = [worker for worker in self._allowed(ready) if worker not in self._tried]
        if self._salted_path:
            workers = [worker for worker in workers if worker.obeys_salt.get(self._salted_path)]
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
        if parsed.hides_usage or parsed.stored.collection:  # the router must be able to read the reply
            headers.popall("Accept-Encoding", None)
        if parsed.caller.tenant:
            drop_credentials(headers)
            headers.update(services.control.key_headers)
            if parsed.stored.creates:  # an engine may make the stored id of it
                headers[REQUEST_ID] = scoped_id(self._record.id, parsed.caller)
        limits = services.transport.limits
        timeout_s = limits.first_token_timeout_s if parsed.job.traits.streamed else limits.reply_timeout_s
        return await services.transport.send(
            worker.url, request.method, request.target, headers, body, timeout_s, once=parsed.stored.starts_job
        )

    async def _deliver(self, attempt: Attempt, reply: Reply) -> None:
        record, relay, status = self._record, self.relay, reply.status
        if relay.begun and (status != 200 or reply.content_type != "text/event-stream"):
            raise _broken()
        record.status = status
        if status < 300:
            attempt.first_token()
            self._settle_suspects(guilty=True)
        stored, on_ids = self._parsed.stored, None
        if stored.collection and status < 300:
            on_ids = functools.partial(self._services.owners.note, stored, self._parsed.caller, attempt.worker)
        if not self._continuation:
            self._request.drop_body()
            self._parsed.edited_body = None
        try:
            await relay.deliver(reply, self._reply_headers(attempt, reply), stored.collection, on_ids)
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
            headers = {}
            if self._parsed.stored.starts_job:
                message, headers = f"{message}; the job may have started, so it was not sent again", dict(NO_RETRY)
            raise _broken() if begun else RequestError(message, status=status, code=code, headers=headers)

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

    def _reply_headers(self, attempt: Attempt, reply: Reply) -> Headers:
        services, parsed, headers = self._services, self._parsed, end_to_end(reply.headers)
        redirect_to_router(headers, attempt.worker.url)
        if reply.status >= 300:
            hide_placement(headers)
        elif services.reply_headers:
            describe_placement(headers, attempt.decision, services.alias_key() if parsed.caller.tenant else None)
        if services.reply_headers:
            headers[REQUEST_ID] = self._record.id
        if reply.status >= 500 and parsed.stored.starts_job:
            headers.update(NO_RETRY)
        if parsed.set_cookie:
            headers.add("Set-Cookie", parsed.set_cookie)
        return headers


def _broken() -> RequestError:
    return RequestError("the worker broke off its reply", status=502, code="worker_failed")
