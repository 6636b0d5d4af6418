"""Turns what is left of a broken stream into a request for another worker."""

import msgspec

from worker.protocol.hashing import TOKEN_BYTES, unpack_tokens
from worker.protocol.http import parse_object
from worker.rendering.chat import CHAT

from ..fleet.member import Member
from ..fleet.pool import Dialect
from ..placement.job import Job
from ..placement.view import WorkerView
from .bodies import decoded
from .connection import Request
from .intake import Parsed
from .resumable import continuing, remaining_limits
from .services import Services
from .transcript import Transcript

END_TOKENS = 4


class Continuation:
    def __init__(self, services: Services, request: Request, first: Parsed) -> None:
        self.transcript = Transcript()
        self._services = services
        self._request = request
        self._first = first

    @property
    def possible(self) -> bool:
        """An unknown engine might answer the unfinished message instead of continuing it."""
        members = self._services.fleet.ready(self._first.model)
        return self.transcript.plain and all(map(_can_continue, members))

    async def rest(self, first_worker: WorkerView) -> Parsed | bytes:
        """The next request, or the stream's last events if no text is missing."""
        request, first, transcript, text = self._request, self._first, self.transcript, self.transcript.text
        limit_bytes = self._services.intake.limits.max_body_bytes
        fields = parse_object(first.edited_body or decoded(request.headers, request.body, limit_bytes))
        fields |= continuing(fields, text)
        parsed = await self._services.intake.reread(request.path, msgspec.json.encode(fields), first)
        job, prompt_tokens = _seen_by(first_worker, parsed.job), _seen_by(first_worker, first.job).tokens
        sent_tokens = max(0, job.tokens - prompt_tokens)
        limits = remaining_limits(fields, sent_tokens)
        if transcript.finished or min(limits.values(), default=1) < 1:
            options = fields.get("stream_options")
            with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
            return transcript.ending(request.path == CHAT, prompt_tokens, sent_tokens, with_usage)
        if type(least := fields.get("min_tokens")) is int:
            limits["min_tokens"] = max(0, least - sent_tokens)
        parsed.edited_body = msgspec.json.encode(fields | limits)
        transcript.resume(prompt_tokens, "" if _ends_in_space(first_worker, job) else text[len(text.rstrip()) :])
        return parsed


def _can_continue(member: Member) -> bool:
    return bool(member.engine) and member.tokens.source == "local" and member.view.holdings.comparable


def _seen_by(worker: WorkerView, job: Job) -> Job:
    return job.variants.get(worker.dialect, job)


def _ends_in_space(worker: WorkerView, job: Job) -> bool:
    renderer = worker.dialect.renderer if isinstance(worker.dialect, Dialect) else None
    end = unpack_tokens(job.prompts[0][-END_TOKENS * TOKEN_BYTES :])
    return renderer is None or renderer.tokenizer.decode(end.tolist())[-1:].isspace()
