"""Keeps a request away from workers whose `max_model_len` is too short for it, where a model's workers differ."""

import math
from collections.abc import Iterable, Sequence

from worker.protocol.errors import RequestError
from worker.protocol.hashing import TOKEN_BYTES

from ..scheduling.request import TokenizedRequest
from ..scheduling.worker_view import WorkerView
from .member import Member

OUTPUT_TOKENS = 256  # the room that is sought for a reply with no stated limit
GUESS_MARGIN = 2  # text is counted at four bytes a token, and digits or code can have twice as many


def fitting(offered: Sequence[Member], members: Iterable[Member], request: TokenizedRequest) -> list[WorkerView]:
    """Those of `offered` that have room. If none has, the longest, since only an engine knows what it would refuse."""
    fit = [member.view for member in offered if member.listed.context_tokens >= _wanted_tokens(member, request)]
    if fit:
        return fit
    longest_tokens = max(member.listed.context_tokens for member in offered)
    for member in members:
        may_return = not member.usable and member.models and member.serves(request.traits.model)
        if may_return and longest_tokens < _needed_tokens(member, request) <= member.listed.context_tokens:
            message = "no worker whose context is long enough for this request is ready"
            raise RequestError(message, status=503, code="no_worker", headers={"Retry-After": "1"})
    return [member.view for member in offered if member.listed.context_tokens == longest_tokens]


def _needed_tokens(member: Member, request: TokenizedRequest) -> float:
    """With fewer, vLLM and SGLang are sure to refuse it."""
    own = request.variants.get(member.view.tokenization, request)
    return min(own.true_tokens, _prompt_tokens(own)) + _output_tokens(own, 0)


def _wanted_tokens(member: Member, request: TokenizedRequest) -> float:
    own = request.variants.get(member.view.tokenization, request)
    guessed_tokens = own.tokens - own.true_tokens
    return _prompt_tokens(own) + (GUESS_MARGIN - 1) * guessed_tokens + _output_tokens(own, OUTPUT_TOKENS)


def _prompt_tokens(request: TokenizedRequest) -> int:
    """Of the longest prompt in a batch."""
    return max(map(len, request.prompts), default=0) // TOKEN_BYTES


def _output_tokens(request: TokenizedRequest, default: int) -> float:
    limit = request.traits.max_tokens
    return default if limit == math.inf else limit
