"""Finds near misses: prompts that share less than a block, or that differ early and then agree again.

It compares each prompt with a few recent ones, held in bounded memory, and reports only positions and counts.
"""

from collections import OrderedDict

from msgspec import Struct

from worker.protocol.hashing import TOKEN_BYTES

from ..scheduling.request import TokenizedRequest

EARLY_TOKENS = 4096  # a prompt that matches further than this is not inspected
KEPT_PROMPT_BYTES = 32_768 * TOKEN_BYTES
KEPT_BYTES = 16 << 20
KEPT_KEYS = 1024
PROMPTS_PER_KEY = 3
PROBE_BYTES = 24 * TOKEN_BYTES
PROBE_OFFSETS_TOKENS = (8, 32, 96)  # how far past a difference to look for agreement
SEARCH_BYTES = 256 * TOKEN_BYTES
UNSTABLE_PROMPTS = 2
SHOWN_PREFIXES = 10


class Divergence(Struct):
    """Where a prompt parts from the most similar recent one."""

    position: int  # the tokens that they share
    rejoined_tokens: int  # the tokens on which they agree again, which no prefix cache can reuse
    prompts: int  # how many recent prompts parted in this block and rejoined, this one included


class UnstablePrefix(Struct):
    """A position at which prompts keep diverging and then agree again, as after a timestamp in a system prompt."""

    position: int
    prompts: int
    lost_tokens: int


class Divergences:
    """Keeps a few recent prompts for each shared prefix, and compares new prompts with them."""

    def __init__(self) -> None:
        self._recent: OrderedDict[int, list[bytes]] = OrderedDict()
        self._recent_bytes = 0
        self._unstable: OrderedDict[int, UnstablePrefix] = OrderedDict()

    def unstable(self) -> list[UnstablePrefix]:
        """The costliest places where prompts keep diverging."""
        repeated = (each for each in self._unstable.values() if each.prompts >= UNSTABLE_PROMPTS)
        return sorted(repeated, key=lambda each: -each.lost_tokens)[:SHOWN_PREFIXES]

    def inspect(self, tokenized: TokenizedRequest, block_size: int, matched_tokens: int) -> Divergence | None:
        """Compares a prompt without remembering it, as `/explain` needs."""
        return self._compare(_keys(tokenized, block_size, matched_tokens), tokenized, block_size, matched_tokens)

    def _compare(
        self, keys: tuple[int, ...], tokenized: TokenizedRequest, block_size: int, matched_tokens: int
    ) -> Divergence | None:
        if not keys:
            return None
        prompt = tokenized.prompts[0]
        start = matched_tokens * TOKEN_BYTES
        block = slice(start, start + block_size * TOKEN_BYTES)  # the first one that missed
        matched = prompt[:start]
        similar = {id(each): each for key in keys for each in self._recent.get(key, ())}
        found = []
        for earlier in similar.values():
            if earlier.startswith(matched):
                shared = start + _common_bytes(prompt[block], earlier[block])
                if shared < min(block.stop, len(prompt), len(earlier)):
                    found.append((_rejoined_bytes(prompt, earlier, shared), shared))
        rejoined, shared = max(found, default=(0, start))
        if not rejoined and shared == start:
            return None
        prompts = 0
        if rejoined:
            seen = self._unstable.get(keys[0])
            prompts = seen.prompts + 1 if seen else 1
        return Divergence(shared // TOKEN_BYTES, rejoined // TOKEN_BYTES, prompts)

    def record(self, tokenized: TokenizedRequest, block_size: int, matched_tokens: int) -> Divergence | None:
        """Compares a prompt, counts what it finds, and remembers the prompt."""
        keys = _keys(tokenized, block_size, matched_tokens)
        divergence = self._compare(keys, tokenized, block_size, matched_tokens)
        if divergence and divergence.rejoined_tokens:
            seen = self._unstable.pop(keys[0], UnstablePrefix(divergence.position, 0, 0))
            self._unstable[keys[0]] = UnstablePrefix(
                min(seen.position, divergence.position), seen.prompts + 1, seen.lost_tokens + divergence.rejoined_tokens
            )
            if len(self._unstable) > KEPT_KEYS:
                self._unstable.popitem(last=False)
        kept = tokenized.prompts[0][:KEPT_PROMPT_BYTES] if keys else b""
        for key in set(keys):
            self._remember(key, kept)
        return divergence

    def _remember(self, key: int, prompt: bytes) -> None:
        prompts = self._recent[key] = [prompt, *self._recent.pop(key, ())]
        self._recent_bytes += len(prompt)
        if len(prompts) > PROMPTS_PER_KEY:
            self._recent_bytes -= len(prompts.pop())
        while self._recent_bytes > KEPT_BYTES or len(self._recent) > KEPT_KEYS:
            _, oldest_prompts = self._recent.popitem(last=False)
            self._recent_bytes -= sum(map(len, oldest_prompts))


def _keys(tokenized: TokenizedRequest, block_size: int, matched_tokens: int) -> tuple[int, ...]:
    """Where to look for similar prompts: by the end of the match, and by the first block. Both cover the salt."""
    if len(tokenized.prompts) != 1 or not tokenized.rendered or matched_tokens > EARLY_TOKENS:
        return ()
    hashes = tokenized.chains(block_size)[0].hashes
    end_of_match = hashes[matched_tokens // block_size - 1] if matched_tokens else tokenized.root
    first_block = hashes[0] if hashes else tokenized.root
    return end_of_match, first_block


def _common_bytes(left: bytes, right: bytes) -> int:
    """The length of the common start, in whole tokens."""
    if left[:TOKEN_BYTES] != right[:TOKEN_BYTES]:
        return 0
    length = min(len(left), len(right))
    difference = int.from_bytes(left[:length]) ^ int.from_bytes(right[:length])
    return (length - (difference.bit_length() + 7) // 8) // TOKEN_BYTES * TOKEN_BYTES


def _rejoined_bytes(prompt: bytes, earlier: bytes, shared: int) -> int:
    """For how long two prompts agree again, soon after they part at the offset `shared`."""
    for offset_tokens in PROBE_OFFSETS_TOKENS:
        start = shared + offset_tokens * TOKEN_BYTES
        probe = prompt[start : start + PROBE_BYTES]
        if len(probe) < PROBE_BYTES:
            break
        found = earlier.find(probe, shared, shared + SEARCH_BYTES)
        if found >= 0:
            return _common_bytes(prompt[start:KEPT_PROMPT_BYTES], earlier[found:])
    return 0
