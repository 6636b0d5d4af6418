"""Whether cost grows as the work does: the CPU time of each row at one size, and at ten times that."""

import functools
import gc
import logging
import sys
import time
from collections.abc import Callable

from benchmarks import growth_fleet
from router.tools.simulator.simulation import Scenario, Simulation
from router.tools.simulator.workloads import generate
from worker.engines import SGLANG, VLLM
from worker.rendering.chat import CHAT, RESPONSES
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model
from worker.rendering.renderer import Renderer
from worker.rendering.rules import ChatRules

TARGET_RATIO = 15
ROUNDS = 3  # each size counts its fastest


def cpu_s(work: Callable[[], object]) -> float:
    gc.collect()
    started_s = time.process_time()
    work()
    return time.process_time() - started_s


def rendering_s(path: str, body: dict, rules: ChatRules) -> float:
    """On a new renderer, so that no text is remembered."""
    renderer = Renderer.load(fetch_model(DEFAULT_MODEL, weights=False), routing=True)
    renderer.prompts(CHAT, {"messages": [{"role": "user", "content": "Hello"}]}, rules)
    return cpu_s(lambda: renderer.prompts(path, body, rules))


def salted_chat(scale: int) -> float:
    roles = ("user", "assistant")
    messages = [{"role": roles[number % 2], "content": f"turn {number:04} " * 100} for number in range(400 * scale)]
    return rendering_s(CHAT, {"messages": messages, "cache_salt": "s" * 500_000 * scale}, VLLM.chat)


def function_calls(rules: ChatRules, scale: int) -> float:
    call = {"type": "function_call", "name": "read", "arguments": "{}"}
    items = [call | {"call_id": f"call-{number}"} for number in range(1600 * scale)]
    return rendering_s(RESPONSES, {"input": [{"role": "user", "content": "Go on."}, *items]}, rules)


def overloaded_simulation(scale: int) -> float:
    trace = generate("chat", 300 * scale)
    return cpu_s(Simulation(trace, Scenario(speed=50), "cache_aware").run)


ROWS: dict[str, Callable[[int], float]] = {
    "a chat of 400 messages, with a cache_salt of 0.5 MB": salted_chat,
    "1,600 function calls in a row, for vLLM": functools.partial(function_calls, VLLM.chat),
    "1,600 function calls in a row, for SGLang": functools.partial(function_calls, SGLANG.chat),
    "simulate chat --speed 50, 300 requests": overloaded_simulation,
    **growth_fleet.ROWS,
}


def main() -> bool:
    """Any arguments choose the rows whose names contain one of them."""
    chosen = [name for name in ROWS if any(word in name for word in sys.argv[1:] or [""])]
    if not chosen:
        raise SystemExit(f"no such row; there are: {'; '.join(ROWS)}")
    logging.disable(logging.WARNING)  # some rows take thousands of workers down
    width = max(map(len, chosen))
    missed = False
    for name in chosen:
        rounds = [(ROWS[name](1), ROWS[name](10)) for _ in range(ROUNDS)]
        small_s, large_s = map(min, zip(*rounds, strict=True))
        ratio = large_s / small_s
        print(f"{name:{width}}  {small_s:.4f} s, at 10x {large_s:.4f} s: {ratio:.1f} (target: at most {TARGET_RATIO})")
        missed |= ratio > TARGET_RATIO
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
