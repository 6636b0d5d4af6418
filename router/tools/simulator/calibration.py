"""Measures a live engine, and fits the simulator's timings to it."""

import asyncio
import secrets
from array import array

from msgspec import Struct

from worker.protocol.errors import SetupError

from ...telemetry.trace_format import MAX_TOKENS
from .engine import Timing
from .prompts import Prompts
from .replay import Endpoint, Replay
from .trace import Trace, TraceRequest

SHORT_TOKENS = 16
FIRST_LONG_TOKENS = 128
LEAST_LONGEST_TOKENS = 2048  # even for a trace of short prompts, whose prefill is lost in a request's overhead
OUTPUT_TOKENS = 17
REPEATS = 3  # the fastest counts, since noise only adds time
SLOW_PROBE_S = 5.0  # no longer prompt is tried after one that took this long
MAX_COST_FACTOR = 1000.0
TOO_LONG = ("http_400", "http_413", "http_422")


class Probe(Struct):
    """How an idle engine served a prompt that it had not cached."""

    prompt_tokens: int
    ttft_s: float
    tpot_s: float


class Calibration(Struct):
    """An engine's timings, as the flags of the same names take them."""

    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    attention_cost: float
    context_cost: float
    longest_prompt_tokens: int  # that was measured


async def calibrate(endpoint: Endpoint, longest_tokens: int) -> Calibration:
    """Doubles the prompt up to `longest_tokens`, or until the engine refuses it or is slow. Raises SetupError."""
    probes: list[Probe] = []
    tokens = SHORT_TOKENS
    while probe := await _probe(endpoint, tokens, may_be_too_long=len(probes) > 1):
        probes.append(probe)
        if tokens >= max(longest_tokens, LEAST_LONGEST_TOKENS) or (probe.ttft_s > SLOW_PROBE_S and len(probes) > 1):
            break
        tokens = max(2 * tokens, FIRST_LONG_TOKENS)
    return fit(probes)


def fit(probes: list[Probe]) -> Calibration:
    """The shortest probe gives a request's overhead. The longest, and one of a quarter its length, give the rest."""
    short = probes[0]
    middle = probes[max(1, len(probes) - 3)]
    long = probes[-1]
    if long.ttft_s <= short.ttft_s or long.prompt_tokens <= short.prompt_tokens or short.tpot_s <= 0:
        raise SetupError("the engine's times do not grow with a request's length: calibrate a real engine that is idle")

    def mean_token_s(probe: Probe) -> float:
        return (probe.ttft_s - short.ttft_s) / (probe.prompt_tokens - short.prompt_tokens)

    mean_position = (short.prompt_tokens + long.prompt_tokens) / 2
    pair_s = 0.0
    if short.prompt_tokens < middle.prompt_tokens < long.prompt_tokens:
        pair_s = 2 * (mean_token_s(long) - mean_token_s(middle)) / (long.prompt_tokens - middle.prompt_tokens)
    pair_s = min(max(0.0, pair_s), 0.95 * mean_token_s(long) / mean_position)  # noise must leave a token some cost
    token_s = mean_token_s(long) - pair_s * mean_position
    context_s = max(0.0, long.tpot_s - short.tpot_s) / (long.prompt_tokens - short.prompt_tokens)
    prefill_tokens_per_s = 1 / token_s
    decode_tokens_per_s = 1 / max(token_s, short.tpot_s)
    scaled = Timing().at_rates(prefill_tokens_per_s, decode_tokens_per_s)
    return Calibration(
        prefill_tokens_per_s=_rounded(prefill_tokens_per_s),
        decode_tokens_per_s=_rounded(decode_tokens_per_s),
        attention_cost=_rounded(min(MAX_COST_FACTOR, pair_s / scaled.pair_s)),
        context_cost=_rounded(min(MAX_COST_FACTOR, context_s / scaled.context_s)),
        longest_prompt_tokens=long.prompt_tokens,
    )


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


async def _probe(endpoint: Endpoint, tokens: int, *, may_be_too_long: bool) -> Probe | None:
    """Sends new prompts of that length one after another, as the turns of a session."""
    requests = [TraceRequest(0, tokens, OUTPUT_TOKENS, array("I"), 0, 0.0 if n else None) for n in range(REPEATS)]
    replay = Replay(Trace(MAX_TOKENS, requests), Prompts(MAX_TOKENS, secrets.randbits(48)), endpoint, speed=1)
    await replay.run(asyncio.Event())
    for cause, message in replay.first_errors.items():
        if may_be_too_long and cause in TOO_LONG:
            return None
        raise SetupError(f"cannot calibrate: a prompt of {tokens} tokens failed as {cause}: {message!r}")
    served = replay.result().served
    tpots_s = [(each.latency_s - each.ttft_s) / (each.output_tokens - 1) for each in served if each.output_tokens > 1]
    if not tpots_s:
        raise SetupError(f"cannot calibrate: {endpoint.url} must obey `ignore_eos`, and report usage on streams")
    return Probe(served[0].prompt_tokens, min(each.ttft_s for each in served), min(tpots_s))
