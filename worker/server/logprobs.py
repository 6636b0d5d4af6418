"""Logprobs in OpenAI's two shapes: chat's, and that of completions."""

from typing import Any

from msgspec import Struct

from ..engine.plan import Logprobs
from ..rendering.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class ScoredToken(Struct):
    """A generated token, its logprobs, and the character offset of its text in the reply."""

    token: int
    logprobs: Logprobs
    text_offset: int


def chat_logprobs(tokenizer: Tokenizer, scored: list[ScoredToken]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        spelling = _bytes(tokenizer, token)
        return {"token": spelling.decode(errors="replace"), "logprob": _finite(logprob), "bytes": list(spelling)}

    return {
        "content": [
            entry(each.token, each.logprobs.chosen) | {"top_logprobs": [entry(*top) for top in each.logprobs.top]}
            for each in scored
        ]
    }


def completion_logprobs(tokenizer: Tokenizer, scored: list[ScoredToken]) -> dict[str, Any]:
    def text(token: int) -> str:
        spelling = _bytes(tokenizer, token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:  # these are keys, so parts of characters must stay apart
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    return {
        "tokens": [text(each.token) for each in scored],
        "token_logprobs": [_finite(each.logprobs.chosen) for each in scored],
        "top_logprobs": [
            {
                text(token): _finite(logprob)
                for token, logprob in (*each.logprobs.top, (each.token, each.logprobs.chosen))
            }
            for each in scored
        ],
        "text_offset": [each.text_offset for each in scored],
    }


def _bytes(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.token_bytes(token) if tokenizer.has_token(token) else b""


def _finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
