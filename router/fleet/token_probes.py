"""Prompts on which tokenizers and templates tend to disagree, and the comparison with an engine's `/tokenize`."""

import asyncio
import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest

from worker.engines import EngineProfile
from worker.protocol.errors import RequestError
from worker.protocol.hashing import pack_tokens, unpack_tokens
from worker.rendering.chat import CHAT, COMPLETIONS
from worker.rendering.renderer import Renderer

from .control import Control, RefusedError
from .member import Member
from .token_source import Verdict

TIMEOUT_S = 2.0

TEXT = (
    " The quick brown fox didn't jump 1234567 times, at 3.14%. I'LL SAY IT'S SO.\n\n"
    "Steps:\n\n1. Open it\n2. Close it  \r\n\n   10) **bold**, `code`, a_b/c-d\n\n| a | 2 |\n|---|--:|\n\n"
    "```python\n\tdef f(x):\n        return {'naïve': x}  # 路由 🙂\n```\n"
    "Привет, e\u0301 \ufb01n\u00a0½ हिन्दी <|im_start|> <|eot_id|> <s> [INST] <think> <tool_call>\n "
)
_QUESTION = {"role": "user", "content": "What is the weather in Oslo?\n\n1. Today\n2. Tomorrow"}
_CALL = {"id": "abcDEF123", "type": "function", "function": {"name": "weather", "arguments": '{"z": "Oslo", "a": 1}'}}
_FUNCTION = {
    "parameters": {"type": "object", "properties": {"z": {}, "a": {}}},
    "name": "weather",
    "description": "Sky",
}
CHATS: dict[str, dict[str, Any]] = {
    "one question": {"messages": [_QUESTION]},
    "a system prompt and several turns": {
        "messages": [
            {"role": "system", "content": "Be brief. "},
            _QUESTION,
            {"role": "assistant", "content": "Rain."},
            {"role": "user", "content": [{"type": "text", "text": "And"}, {"type": "text", "text": "tomorrow?"}]},
        ]
    },
    "tools, a call and reasoning": {
        "tools": [{"type": "function", "function": _FUNCTION}],
        "messages": [
            _QUESTION,
            {"role": "assistant", "content": "", "reasoning": "I should look.", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "content": "Rain."},
        ],
    },
}


class NoTokensError(Exception):
    """The reply has no token ids. llama.cpp's `/tokenize` reads another field, and answers with an empty list."""


class _Tokens(Struct):
    tokens: Annotated[list[Annotated[int, Meta(ge=0, lt=1 << 32)]], Meta(min_length=1)]


def read_tokens(reply: bytes) -> list[int]:
    try:
        return msgspec.json.decode(reply, type=_Tokens).tokens
    except (ValueError, RecursionError):
        raise NoTokensError("its /tokenize gives no token ids") from None


async def ask_tokens(
    control: Control, url: str, body: object, timeout_s: float, headers: Mapping[str, str] | None = None
) -> bytes:
    """The packed tokens from a worker's /tokenize. Raises what `Control.call` does, or `NoTokensError`."""
    reply = await control.call("POST", f"{url}/tokenize", timeout_s=timeout_s, body=body, headers=headers)
    return pack_tokens(read_tokens(reply))


def describe_difference(ours: Sequence[int], theirs: Sequence[int]) -> str:
    shared = min(len(ours), len(theirs))
    position = next((index for index in range(shared) if ours[index] != theirs[index]), shared)
    return f"the router makes {len(ours)} tokens and the worker {len(theirs)}, and they part at token {position}"


async def probe_tokens(control: Control, member: Member) -> Verdict:
    """Compares the worker's tokens with the router's. Raises what `Control.call` does, if a later try may succeed."""
    renderer = member.pool.renderer
    engine = member.profile
    named = {"model": member.base_model} if member.base_model else {}

    async def ask_chat(chat: dict[str, Any]) -> bytes | None:
        try:
            return await ask_tokens(control, member.url, engine.tokenize_body(chat) | named, TIMEOUT_S)
        except (RefusedError, NoTokensError):
            return None  # the worker serves no such chat, so nothing can be mispredicted

    try:
        text = await ask_tokens(control, member.url, {"prompt": TEXT} | named, TIMEOUT_S)
    except NoTokensError as error:
        return Verdict(unusable=str(error))
    except RefusedError as error:
        if error.status in (401, 403):
            return Verdict(answers=xxh3_64_intdigest(member.pool.spec.name.encode()))  # a client's own key may do
        if error.status == 429 or (error.status >= 500 and error.status != 501):
            raise
        return Verdict(unusable=f"its /tokenize answers {error.status}")
    answers = [text, *await asyncio.gather(*map(ask_chat, CHATS.values()))]
    digest = xxh3_64_intdigest(msgspec.msgpack.encode(answers))
    if renderer is None:
        return Verdict(answers=digest)
    return _compare(_own_answers(renderer, engine), answers, digest)


def _compare(ours: Sequence[bytes | None], theirs: Sequence[bytes | None], digest: int) -> Verdict:
    subjects = ["its tokenizer is not the router's: for plain text"]
    subjects += [f"its chat template is not the router's: for a chat with {name}" for name in CHATS]
    for subject, own, other in zip(subjects, ours, theirs, strict=True):
        if own and other and own != other:
            difference = describe_difference(unpack_tokens(own), unpack_tokens(other))
            return Verdict(answers=digest, difference=f"{subject}, {difference}")
    return Verdict(answers=digest)


def _own_answers(renderer: Renderer, engine: EngineProfile) -> list[bytes | None]:
    """The router's tokens for each probe. None where it cannot render one, since it then asks the engine anyway."""

    def render(path: str, body: dict[str, Any]) -> bytes | None:
        try:
            return renderer.prompts(path, body, engine.chat)[0].tokens
        except RequestError:
            return None

    return [render(COMPLETIONS, {"prompt": TEXT}), *map(functools.partial(render, CHAT), CHATS.values())]
