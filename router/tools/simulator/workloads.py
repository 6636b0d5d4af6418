"""Generated traces, so that trying a policy needs no download. They show kinds of sharing, not anyone's traffic."""

import itertools
import math
import random
from array import array
from collections.abc import Callable, Iterator

from .trace import USUAL_BLOCK_SIZE, Trace, TraceRequest

MAX_PROMPT_TOKENS = 128_000


class _Prompts:
    """Grows prompts from one another. A block that was partial gets a new number when it fills."""

    def __init__(self, rng: random.Random, load: float) -> None:
        self.rng = rng
        self._load = load
        self._numbers = itertools.count()

    def length(self, median: int, spread: float = 1.0) -> int:
        return max(1, min(round(self.rng.lognormvariate(math.log(median), spread)), 16 * median))

    def extend(
        self, before: TraceRequest | None, arrival_s: float, tokens: int, output_tokens: int = 1
    ) -> TraceRequest:
        blocks = before.blocks[:] if before else array("I")
        if before:
            tokens += before.prompt_tokens
        blocks.extend(itertools.islice(self._numbers, tokens // USUAL_BLOCK_SIZE - len(blocks)))
        return TraceRequest(arrival_s, tokens, output_tokens, blocks)

    def arrivals(self, per_s: float) -> Iterator[float]:
        return itertools.accumulate(self.rng.expovariate(per_s * self._load) for _ in itertools.count())


def _chat(prompts: _Prompts) -> Iterator[list[TraceRequest]]:
    """People: one system prompt, half of the chats ending after a turn, and pauses of about half a minute."""
    system = prompts.extend(None, 0, 600)
    for start_s in prompts.arrivals(3.0):
        turns = [prompts.extend(system, start_s, prompts.length(4000), prompts.length(250, 0.7))]
        while prompts.rng.random() < (0.5 if len(turns) == 1 else 0.7):
            last = turns[-1]
            arrival_s = last.arrival_s + last.output_tokens / 40 + prompts.length(25, 0.8)
            turns.append(prompts.extend(last, arrival_s, last.output_tokens + prompts.length(200), prompts.length(250)))
        yield turns


def _agent(prompts: _Prompts) -> Iterator[list[TraceRequest]]:
    """Programs: a long shared preamble, dozens of turns, short pauses, and tool results that pile up."""
    preambles = [prompts.extend(None, 0, tokens) for tokens in (6000, 9000, 14_000)]
    for start_s in prompts.arrivals(0.12):
        turns = [prompts.extend(prompts.rng.choice(preambles), start_s, prompts.length(6000), prompts.length(200))]
        while prompts.rng.random() < 0.97:
            last = turns[-1]
            arrival_s = last.arrival_s + last.output_tokens / 40 + prompts.length(4)
            turns.append(prompts.extend(last, arrival_s, last.output_tokens + prompts.length(900), prompts.length(200)))
        yield turns


def _agent_sessions(prompts: _Prompts) -> Iterator[list[TraceRequest]]:
    """The same programs in a closed loop: each waits for its reply, runs a tool for a few seconds, and returns."""
    for session, turns in enumerate(_agent(prompts)):
        turns[0].session = session
        for before, turn in itertools.pairwise(turns):
            turn.session = session
            turn.delay_s = prompts.length(2000) / 1000
            turn.arrival_s = before.arrival_s + turn.delay_s
        yield turns


def _documents(prompts: _Prompts) -> Iterator[list[TraceRequest]]:
    """Single questions about 300 long documents, a few of which get most of them."""
    documents = [prompts.extend(None, 0, prompts.length(14_000, 0.6)) for _ in range(300)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(documents) + 1)))
    for start_s in prompts.arrivals(9.0):
        [document] = prompts.rng.choices(documents, cum_weights=weights)
        yield [prompts.extend(document, start_s, prompts.length(100), prompts.length(120, 0.7))]


def _no_reuse(prompts: _Prompts) -> Iterator[list[TraceRequest]]:
    """Nothing in common."""
    for start_s in prompts.arrivals(10.0):
        yield [prompts.extend(None, start_s, prompts.length(4000), prompts.length(250, 0.7))]


WORKLOADS: dict[str, Callable[[_Prompts], Iterator[list[TraceRequest]]]] = {
    "chat": _chat,
    "agent": _agent,
    "agent_sessions": _agent_sessions,
    "documents": _documents,
    "no_reuse": _no_reuse,
}


def generate(workload: str, requests: int, seed: int = 0, load: float = 1.0) -> Trace:
    """The first `requests` of an endless workload, which at a `load` of 1 keeps eight default workers busy.

    `load` scales how often conversations start, and leaves their pauses alone.
    """
    made: list[TraceRequest] = []
    horizon_s = math.inf
    for conversation in WORKLOADS[workload](_Prompts(random.Random(seed), load)):
        if conversation[0].arrival_s > horizon_s:
            break
        made += (turn for turn in conversation if turn.prompt_tokens <= MAX_PROMPT_TOKENS)
        if horizon_s == math.inf and len(made) >= requests:
            horizon_s = max(turn.arrival_s for turn in made)
    made = sorted(made, key=lambda request: request.arrival_s)[:requests]
    start_s = made[0].arrival_s
    for request in made:
        request.arrival_s = round(request.arrival_s - start_s, 3)
    return Trace(USUAL_BLOCK_SIZE, made)
