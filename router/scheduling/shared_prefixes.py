"""Tells a prefix that many conversations share from one conversation's own history.

Computing a shared prefix on one more worker is paid for once and serves many. Without that, the first worker to
hold a system prompt would draw every new conversation.
"""

from collections import OrderedDict

from msgspec import Struct

from worker.protocol.hashing import TOKEN_BYTES

from .fading_sum import FadingSum
from .request import TokenizedRequest

KEPT_BRANCH_POINTS = 8192
HALF_LIFE_S = 60.0
SHORT_TOKENS = 128  # a shared prefix this short is not worth a detour
NEXT_TOKENS = 64  # at least; prompts may part anywhere in the block after their match


class BranchPoint(Struct):
    """A block at which matches have ended."""

    next_tokens: bytes  # how the latest of those prompts went on
    branches: FadingSum  # how many went another way than the one before


class SharedPrefixes:
    """The recent branch points: blocks after which prompts have gone different ways."""

    def __init__(self) -> None:
        self._points: OrderedDict[int, BranchPoint] = OrderedDict()

    def share(self, request: TokenizedRequest, block_size: int, matched_tokens: int, now_s: float) -> float:
        """How much of the cost of computing the matched prefix elsewhere is this request's to bear, from 0 to 1."""
        point = self._points.get(last_matched(request, block_size, matched_tokens))
        if point is None or _next_tokens(request, block_size, matched_tokens).startswith(point.next_tokens):
            return 1.0
        return 0.0 if matched_tokens <= SHORT_TOKENS else 1 / (1 + point.branches.at(now_s))

    def record(self, request: TokenizedRequest, block_size: int, matched_tokens: int, now_s: float) -> None:
        block_hash = last_matched(request, block_size, matched_tokens)
        if not block_hash:
            return
        next_tokens = _next_tokens(request, block_size, matched_tokens)
        point = self._points.pop(block_hash, None) or BranchPoint(next_tokens, FadingSum(HALF_LIFE_S))
        point.branches.add(not next_tokens.startswith(point.next_tokens), now_s)
        point.next_tokens = next_tokens
        self._points[block_hash] = point
        if len(self._points) > KEPT_BRANCH_POINTS:
            self._points.popitem(last=False)


def last_matched(request: TokenizedRequest, block_size: int, matched_tokens: int) -> int:
    if len(request.prompts) != 1 or not matched_tokens:
        return 0
    return request.chains(block_size)[0].hashes[matched_tokens // block_size - 1]


def _next_tokens(request: TokenizedRequest, block_size: int, matched_tokens: int) -> bytes:
    end = matched_tokens + max(NEXT_TOKENS, block_size)
    return request.prompts[0][matched_tokens * TOKEN_BYTES : end * TOKEN_BYTES]
