"""Sends the two legs of a split request, and gives the decode worker's reply. If one leg fails, the other is ended."""

import asyncio
import math
from collections.abc import Callable

from yarl import URL

from worker.engines.transfers import TRANSFERS, HandoffError, LegEdits, PrefillSide
from worker.protocol.reply_scanner import StreamScanner, read_whole
from worker.rendering.chat import RESPONSES

from ..dispatch.contract import Breakage, Facts, Leg, OpenAttempt
from ..prompts.edits import member_names
from ..scheduling.worker_view import RANK_HEADER
from .http.headers import Headers
from .http.reply import Reply, UpstreamError
from .http.request import HttpRequest
from .http.transport import Transport
from .relay import EVENT_STREAM
from .reply_headers import retry_after_s
from .worker_bodies import with_members

FRESH_SHARE = 1 / 6  # of the lease, within which the decode leg must be sent
TAKEN_SHARE = 2 / 3  # and within which its stream must begin
STRAGGLER_S = 1.0  # for the end of a joint prefill leg, once the reply is over


class PrefillLegError(Exception):
    """The prefill leg has failed, and has been reported. `refusal` is its reply, if that has an error's status."""

    def __init__(self, refusal: Reply | None = None) -> None:
        super().__init__("the prefill leg failed")
        self.refusal = refusal


class SplitSender:
    """For one attempt. `plain` is the body, and `headers_for` gives a leg's headers."""

    def __init__(
        self,
        transport: Transport,
        request: HttpRequest,
        plain: bytes,
        attempt: OpenAttempt,
        headers_for: Callable[[Leg], Headers],
    ) -> None:
        self._prefill, self._decode = attempt.legs
        self._transfer = TRANSFERS[self._prefill.transfer or ""]
        self._transport = transport
        self._request = request
        self._plain = plain
        self._names = member_names(plain)
        self._attempt = attempt
        self._headers_for = headers_for
        self._prefilling: asyncio.Task[LegEdits] | None = None
        rank = self._prefill.headers.get(RANK_HEADER)
        side = PrefillSide(URL(self._prefill.url).host or "", self._prefill.bootstrap_port, int(rank) if rank else None)
        self._members = self._transfer.prefill_members(request.path.rstrip("/"), self._names, side)

    async def send(self, timeout_s: float, is_streamed: bool) -> Reply:
        """Raises PrefillLegError, or what `Transport.send` does for the decode leg."""
        if self._transfer.is_joint:
            return await self._send_together(timeout_s)
        edits = await self._run_prefill(timeout_s)
        lease_s = self._transfer.lease_s
        if lease_s is None:
            return await self._send(self._decode, edits, timeout_s)
        by_s = self._transport.unread_since_s + FRESH_SHARE * lease_s
        # On Responses, nothing shows the first token of a tool call that the engine's parser holds back.
        shows_prefill = is_streamed and not (self._request.path.startswith(RESPONSES) and "tools" in self._names)
        taken_s = min(timeout_s, TAKEN_SHARE * lease_s) if shows_prefill else timeout_s
        reply = await self._send(self._decode, edits, taken_s, by_s)
        reply.after_prefill_s = timeout_s
        return reply

    def watch(self, reply: Reply) -> None:
        """A decode worker may open its stream before it has the KV. A prefill leg that then fails must end that."""

        def on_end(task: asyncio.Task[LegEdits]) -> None:
            if not task.cancelled() and task.exception():
                reply.give_up()

        if self._prefilling:
            self._prefilling.add_done_callback(on_end)

    async def finish(self) -> None:
        """After a whole reply. The prefill worker's count of its hits may still be on its way."""
        if self._prefilling and not self._prefilling.done():
            await asyncio.wait([self._prefilling], timeout=STRAGGLER_S)

    def close(self) -> None:
        task = self._prefilling
        if task and not task.cancel() and not task.cancelled():
            error = task.exception()
            if isinstance(error, PrefillLegError) and error.refusal:
                error.refusal.close()

    async def _send_together(self, timeout_s: float) -> Reply:
        prefilling = self._prefilling = asyncio.create_task(self._run_prefill(timeout_s))
        decoding = asyncio.create_task(self._send(self._decode, LegEdits(self._members), timeout_s))
        try:
            await asyncio.wait([prefilling, decoding], return_when=asyncio.FIRST_COMPLETED)
            if not decoding.done():
                prefilling.result()
            return await decoding
        except BaseException:
            if not decoding.cancel() and not decoding.cancelled() and not decoding.exception():
                decoding.result().close()
            raise

    async def _run_prefill(self, timeout_s: float) -> LegEdits:
        facts = Facts()
        refusal = None
        try:
            reply = await self._send(self._prefill, LegEdits(self._members, {"Accept-Encoding": "identity"}), timeout_s)
            facts.status = reply.status
            if reply.status == 200:
                edits = self._transfer.decode_edits(await _read_to_end(reply, facts), facts.usage.cached_tokens)
                if facts.breakage is None:
                    self._attempt.prefill_leg_ended(facts)
                    return edits
            else:
                facts.retry_after_s = retry_after_s(reply.headers)
                refusal = reply
        except UpstreamError as error:
            facts.breakage = Breakage(str(error), error.unreachable, error.timed_out, 503 if error.busy else None)
        except HandoffError as error:
            facts.breakage = facts.breakage or Breakage(str(error))
        self._attempt.prefill_leg_ended(facts)
        raise PrefillLegError(refusal)

    async def _send(self, leg: Leg, edits: LegEdits, timeout_s: float, by_s: float = math.inf) -> Reply:
        headers = self._headers_for(leg)
        headers.update(edits.headers)
        body = with_members(self._plain, self._names, edits.members, leg, headers)
        return await self._transport.send(leg.url, "POST", self._request.target, headers, body, timeout_s, by_s=by_s)


async def _read_to_end(reply: Reply, facts: Facts) -> bytes:
    """Notes the reply's usage, and any error in it. Returns its body, unless that is a stream."""
    parts: list[bytes] = []
    scanner = StreamScanner(facts.usage) if reply.content_type == EVENT_STREAM else None

    def take(chunk: bytes) -> bool:
        if scanner is None:
            parts.append(chunk)
            return True
        scanner.feed(chunk)
        return scanner.progressed

    try:
        await reply.pump(take)
    finally:
        reply.close()
    body = b"".join(parts)
    if failure := scanner.failure if scanner else read_whole(body, facts.usage):
        facts.breakage = Breakage("it answered with an error under a status of success", named_status=failure.status)
    return body
