"""The few prefixes that many conversations share, kept in bounded memory so that a new worker can be warmed.

Of two requests that branch at the same block, it keeps what they have in common, as a request of its own. That
suits any tokenizer and template, and holds nothing that only one conversation said.
"""

import math
from os.path import commonprefix
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from worker.net.http import parse_object
from worker.protocol.errors import RequestError
from worker.rendering.chat import MATCHED_PATHS

MIN_TOKENS = 64
MAX_BODY_BYTES = 1 << 20
KEPT_PREFIXES = 64
KEPT_BYTES = 16 << 20
HALF_LIFE_S = 600.0

_SETTINGS = (
    "model tools system instructions documents chat_template_kwargs reasoning_effort cache_salt lora_path".split()
)
_PROMPTS = ("messages", "input", "prompt")


class HotPrefix(Struct):
    """A shared prefix that ends at a branch point. Its heat is its tokens times its recent uses."""

    route: str
    path: str
    tokens: int
    body: bytes  # a whole request, until a second shows what is shared
    shared: bool = False  # whether `body` has been cut down to what two requests share
    uses: float = 0.0
    at_s: float = 0.0

    def heat(self, now_s: float) -> float:
        return self.tokens * self.uses * math.exp2((self.at_s - now_s) / HALF_LIFE_S)


class HotPrefixes:
    """The branch points that are used most, each with a request that ends there."""

    def __init__(self) -> None:
        self._by_hash: dict[int, HotPrefix] = {}
        self._enabled = True

    def configure(self, *, enabled: bool) -> None:
        """While it is off, the router keeps no prompts."""
        self._enabled = enabled
        if not enabled:
            self._by_hash.clear()

    def hottest(self, route: str, now_s: float) -> list[HotPrefix]:
        found = (each for each in self._by_hash.values() if each.shared and each.route == route)
        return sorted(found, key=lambda each: -each.heat(now_s))

    def note_use(self, block_hash: int, tokens: int, now_s: float) -> bool:
        """A request's match has ended at a branch point. True if `note_body` should follow."""
        if not self._enabled or tokens < MIN_TOKENS:
            return False
        known = self._by_hash.get(block_hash)
        if known:
            known.uses = known.heat(now_s) / known.tokens + 1
            known.at_s = now_s
        return known is None or not known.shared

    def note_body(self, block_hash: int, seen: HotPrefix, now_s: float) -> None:
        if not self._enabled or len(seen.body) > MAX_BODY_BYTES or seen.path not in MATCHED_PATHS:
            return
        known = self._by_hash.get(block_hash)
        if known is None:
            self._by_hash[block_hash] = replace(seen, uses=1.0, at_s=now_s)
            self._make_room(now_s)
        elif not known.shared and known.path == seen.path and known.body != seen.body:
            common = common_request(seen.path, known.body, seen.body)
            known.body = common or known.body
            known.shared = common is not None

    def _make_room(self, now_s: float) -> None:
        prefixes = self._by_hash
        while len(prefixes) > KEPT_PREFIXES or sum(len(each.body) for each in prefixes.values()) > KEPT_BYTES:
            del prefixes[min(prefixes, key=lambda block_hash: prefixes[block_hash].heat(now_s))]


def common_request(path: str, first_body: bytes, second_body: bytes) -> bytes | None:
    """The shortest request that starts as both do."""
    try:
        first = parse_object(first_body)
        second = parse_object(second_body)
        fields = {name: first[name] for name in _SETTINGS if name in first and first[name] == second.get(name)}
        for name in ("system", "instructions"):
            start = None if name in fields else _common(first.get(name), second.get(name))
            if start:
                fields[name] = start
        name = next(name for name in _PROMPTS if name in first)
        prompt = _common(first[name], second.get(name))
    except (RequestError, RecursionError, StopIteration):
        return None
    if name == "prompt" and not prompt:
        return None
    prompt = prompt or []
    if name != "prompt" and isinstance(prompt, list) and not _ends_with_user(prompt):
        prompt = [*prompt, {"role": "user", "content": "."}]
    limit = {"max_output_tokens": 1, "store": False} if path == "/v1/responses" else {"max_tokens": 1}
    return msgspec.json.encode(fields | {name: prompt} | limit)


def _ends_with_user(messages: list[Any]) -> bool:
    return bool(messages) and isinstance(messages[-1], dict) and messages[-1].get("role") == "user"


def _common(first: Any, second: Any) -> Any:
    """The common start of two texts, lists, messages or content parts. Empty or None if they have none."""
    if isinstance(first, str) and isinstance(second, str):
        return commonprefix([first, second])  # noqa: RUF071 (texts, not paths)
    if isinstance(first, list) and isinstance(second, list):
        for index, (ours, theirs) in enumerate(zip(first, second, strict=False)):
            if ours != theirs:
                start = _common(ours, theirs)
                return [*first[:index], start] if start else first[:index]
        return first[: len(second)]
    if isinstance(first, dict) and isinstance(second, dict):
        labels = {key: first[key] for key in ("role", "type") if key in first}
        key = "content" if "content" in first else "text"
        if labels.items() <= second.items() and labels.get("role") != "tool":
            start = _common(first.get(key), second.get(key))
            return labels | {key: start} if start else None
    return None
