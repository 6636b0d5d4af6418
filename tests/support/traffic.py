"""Prompts, and readers of replies."""

import json
import random

WORDS = """
river stone cloud market winter garden engine letter bridge forest window silver copper harbor valley candle
pocket ladder meadow signal thunder basket mirror island planet rocket shadow temple violin walnut
""".split()


def tokens(seed, count):
    rng = random.Random(f"tokens {seed}")
    return [rng.randrange(100, 40_000) for _ in range(count)]


def words(seed, count):
    return " ".join(random.Random(f"words {seed}").choices(WORDS, k=count))


def cached(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def events(reply):
    """The JSON events of a stream that ended properly."""
    *data, last = [line.removeprefix("data: ") for line in reply.text.split("\n\n") if line]
    assert last == "[DONE]"
    return [json.loads(line) for line in data]
