"""Turns what is left of a broken stream into a request for another worker."""

import msgspec

from worker.net.http import parse_object
from worker.protocol.hashing import TOKEN_BYTES, unpack_tokens
from worker.rendering.chat import CHAT

from ..dispatch.contract import Leg
from ..fleet.pool import TokenizationProfile
from ..prompts.bodies import decoded
from ..prompts.preprocessor import Prepared, Preprocessor
from ..prompts.resumable import continuing, remaining_limits
from ..scheduling.request import TokenizedRequest
from .http.request import HttpRequest
from .transcript import Transcript

END_TOKENS = 4  # decoded to see whether a prompt ends in white space


class Continuation:
    """Keeps what the client has had of a stream, so that another worker can go on from there."""

    def __init__(self, preprocessor: Preprocessor, request: HttpRequest, first: Prepared) -> None:
        self.transcript = Transcript()
        self._preprocessor = preprocessor
        self._first_leg: Leg | None = None
        self._request = request
        self._first = first

    @property
    def possible(self) -> bool:
        """Needs a plain-text reply and known engines: another might answer the unfinished message, not continue it."""
        groups = self._preprocessor.catalog().groups(self._first.request.traits.model)
        return self.transcript.plain and all(group.can_continue for group in groups.values())

    async def rest(self, broken_leg: Leg) -> Prepared | bytes:
        """The next request, or the stream's last events if no text is missing."""
        request = self._request
        first = self._first
        transcript = self.transcript
        text = transcript.text
        first_leg = self._first_leg = self._first_leg or broken_leg
        limit_bytes = self._preprocessor.rules.limits.max_body_bytes
        fields = parse_object(first.edited_body or decoded(request.headers, request.body, limit_bytes))
        fields |= continuing(fields, text)
        prepared = await self._preprocessor.reread(request.path, msgspec.json.encode(fields), first)
        tokenized = _seen_by(first_leg, prepared.request)
        prompt_tokens = _seen_by(first_leg, first.request).tokens
        sent_tokens = max(0, tokenized.tokens - prompt_tokens)
        limits = remaining_limits(fields, sent_tokens)
        if transcript.finished or min(limits.values(), default=1) < 1:
            options = fields.get("stream_options")
            with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
            return transcript.ending(request.path == CHAT, prompt_tokens, sent_tokens, with_usage)
        min_tokens = fields.get("min_tokens")
        if type(min_tokens) is int:
            limits["min_tokens"] = max(0, min_tokens - sent_tokens)
        prepared.edited_body = msgspec.json.encode(fields | limits)
        dropped_space = "" if _ends_in_space(first_leg, tokenized) else text[len(text.rstrip()) :]
        transcript.resume(prompt_tokens, dropped_space)
        return prepared


def _seen_by(leg: Leg, tokenized: TokenizedRequest) -> TokenizedRequest:
    return tokenized.variants.get(leg.tokenization, tokenized)


def _ends_in_space(leg: Leg, tokenized: TokenizedRequest) -> bool:
    renderer = leg.tokenization.renderer if isinstance(leg.tokenization, TokenizationProfile) else None
    end = unpack_tokens(tokenized.prompts[0][-END_TOKENS * TOKEN_BYTES :])
    return renderer is None or renderer.tokenizer.decode(end.tolist())[-1:].isspace()
