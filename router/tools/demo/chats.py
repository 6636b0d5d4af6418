"""Multi-turn chats about documents, and a client that plays them. Every run sends the same prompts in one order."""

import asyncio
import random
import time
from collections.abc import Callable

import aiohttp

from worker.protocol.errors import SetupError

from ..simulator.replay import KEEPALIVE_S, WORKER_HEADER, ReplyError, read_stream
from ..simulator.results import Run, Served

DOCUMENT_WORDS = 300
QUESTION_WORDS = 30
REPLY_TOKENS = 8
TURN_TIMEOUT_S = 600.0
_WORDS = """
order invoice refund parcel address account payment delivery warranty receipt customer product price discount
return policy support ticket status number date store online card credit balance limit service report update
""".split()

Messages = list[dict[str, str]]


def rounds(chats: int, turns: int) -> list[list[Messages]]:
    """Each round gives every chat one turn, in a shuffled order. Earlier answers are scripted, as the questions are."""
    rng = random.Random(0)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(_WORDS, k=words))}

    scripts = [[message("system", DOCUMENT_WORDS)] for _ in range(chats)]
    played = []
    for _ in range(turns):
        for script in scripts:
            script.append(message("user", QUESTION_WORDS))
        played.append([list(script) for script in rng.sample(scripts, chats)])
        for script in scripts:
            script.append(message("assistant", REPLY_TOKENS))
    return played


async def play(url: str, played: list[list[Messages]], clients: int, on_end: Callable[[], None] = lambda: None) -> Run:
    """Sends one round after another, with at most `clients` requests in flight."""
    concurrency = asyncio.Semaphore(clients)
    start_s = time.monotonic()

    async def take_turn(messages: Messages) -> Served:
        body = {"messages": messages, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with concurrency:
            sent_s = time.monotonic()
            try:
                async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
                    first_token_s, usage = await read_stream(reply)
            except (ReplyError, aiohttp.ClientError, TimeoutError) as error:
                raise SetupError(f"a chat failed: {error.args[-1] if error.args else 'no answer in time'}") from None
        on_end()
        return Served(
            arrival_s=sent_s - start_s,
            ttft_s=first_token_s - sent_s,
            latency_s=time.monotonic() - sent_s,
            prompt_tokens=usage.prompt_tokens or 0,
            cached_tokens=usage.cached_tokens,
            worker_id=reply.headers[WORKER_HEADER],
        )

    connector = aiohttp.TCPConnector(keepalive_timeout=KEEPALIVE_S)
    timeout = aiohttp.ClientTimeout(TURN_TIMEOUT_S)
    served: list[Served] = []
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        for chats in played:
            served += await asyncio.gather(*map(take_turn, chats))
    return Run(served, {}, sorted({turn.worker_id for turn in served}), None)
