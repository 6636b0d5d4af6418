"""Compares some live requests' tokens with the engine's, for the differences that no fixed probe shows."""

import asyncio
import time
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from worker.net.http import parse_object
from worker.protocol.errors import RequestError
from worker.protocol.hashing import TOKEN_BYTES, unpack_tokens

from ..fleet.control import CONTROL_FAULTS, Control, RefusedError
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..fleet.token_probes import NoTokensError, ask_tokens, describe_difference
from ..scheduling.request import TokenizedRequest
from ..scheduling.worker_view import WorkerView
from .engine_tokens import TIMEOUT_S
from .queries import queries

INTERVAL_S = 5.0
MAX_TOKENS = 32_768  # the body of a sample is parsed on the event loop
BURST = 16  # at the start, and after a reply that counted other tokens than the router
BURST_INTERVAL_S = 60.0


class TokenSample(Struct):
    """A request that is kept until its reply, to be sent to `/tokenize` then."""

    path: str
    body: bytes
    credentials: Mapping[str, str]


class TokenSampler:
    """Samples one request in every `INTERVAL_S`, by a token bucket. It is checked after its reply, so nothing waits."""

    def __init__(self, fleet: Fleet, control: Control) -> None:
        self._fleet = fleet
        self._control = control
        self._due_s = -INTERVAL_S * BURST
        self._next_burst_s = 0.0
        self._checks: set[asyncio.Task[None]] = set()

    def wants(self, request: TokenizedRequest, now_s: float) -> bool:
        if now_s < self._due_s or not (request.exact and len(request.prompts) == 1) or request.tokens > MAX_TOKENS:
            return False
        self._due_s = max(self._due_s, now_s - INTERVAL_S * (BURST - 1)) + INTERVAL_S
        return True

    def note_reply(
        self, sample: TokenSample | None, worker: WorkerView, tokenized: TokenizedRequest, prompt_tokens: int | None
    ) -> None:
        """`tokenized` is what `worker` is taken to make of the request, and `prompt_tokens` its reply's count."""
        if not (tokenized.exact and len(tokenized.prompts) == 1):
            return
        if sample is None:
            if prompt_tokens not in (None, tokenized.tokens):
                self._allow_burst(time.monotonic())
            return
        member = self._fleet.member_of(worker)
        if member and member.may_be_asked and member.tokens.source == "local":
            check = asyncio.create_task(self._check(sample, member, tokenized.prompts[0], prompt_tokens))
            self._checks.add(check)
            check.add_done_callback(self._checks.discard)

    def close(self) -> None:
        for check in self._checks:
            check.cancel()

    def _allow_burst(self, now_s: float) -> None:
        if now_s >= self._next_burst_s:
            self._due_s = -INTERVAL_S * BURST
            self._next_burst_s = now_s + BURST_INTERVAL_S

    async def _check(self, sample: TokenSample, member: Member, ours: bytes, prompt_tokens: int | None) -> None:
        try:
            asked = queries(sample.path, parse_object(sample.body), member.tokenization, "")
        except RequestError:  # the body is compressed
            return
        verdict = member.verdict
        if not (verdict and asked):
            return
        try:
            theirs = await ask_tokens(self._control, member.url, asked[0].body, TIMEOUT_S, sample.credentials)
        except (*CONTROL_FAULTS, RefusedError, NoTokensError):
            return
        # /tokenize can be wrong too, and the reply's own count outranks it.
        if theirs != ours and prompt_tokens in (None, len(theirs) // TOKEN_BYTES):
            where = describe_difference(unpack_tokens(ours), unpack_tokens(theirs))
            difference = f"its tokens are not the router's: for a request to {sample.path}, {where}"
            self._fleet.revise_verdict(member, replace(verdict, difference=difference))
