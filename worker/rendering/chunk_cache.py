"""Remembers the tokens of chunks of text, so that a returning conversation tokenizes only its end.

A text is cut just before an added token, since a tokenizer splits there first and treats the sides apart.
The later chunk then opens with that token, so rules for the start of a text (a prefix space) find nothing
to act on. Each cut depends only on the text up to it, so a conversation keeps its chunks as it grows.
"""

import re
import string
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from hashlib import sha256

from msgspec import Struct
from tokenizers import AddedToken
from xxhash import xxh3_128_digest

from ..protocol.hashing import pack_tokens
from .tokenizer import Tokenizer

STRETCH_CHUNKS = 16
_ENTRY_OVERHEAD_BYTES = 200
_NON_WORD_CHARS = frozenset(string.punctuation) - {"_"}


class Salt(Struct, frozen=True):
    """What keeps equal texts apart in the cache."""

    client: bytes = b""  # a digest of the request's `cache_salt`, so that no client can time another's prompts
    tokenizer: Tokenizer | None = None  # for an engine whose tokenizer is not the cache's own


_NO_SALT = Salt()


class ChunkCache:
    """An LRU cache from chunks of text to their tokens. Thread-safe, and keyed by digest, so it holds no text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_text: str,
        *,
        capacity_bytes: int = 64 << 20,
        min_chunk_chars: int = 1024,
        routing: bool = False,
    ) -> None:
        """Cuts only at tokens that `template_text` mentions: a search for every added token would be slow."""
        added = tokenizer.added_tokens
        cuts = [token.content for token in added if token.content in template_text and _is_safe_cut(token, added)]
        self._cut = re.compile("|".join(map(re.escape, cuts))) if cuts else None
        self._cuts = tuple(cuts)
        self._tokenizer = tokenizer
        self._can_cut = {tokenizer: True}
        # On a worker, a collision would give one client another's tokens. On a router it can only misroute.
        self._digest: Callable[[bytes], bytes] = xxh3_128_digest if routing else lambda data: sha256(data).digest()
        self._capacity_bytes = capacity_bytes
        self._min_chunk_chars = min_chunk_chars
        self._lock = threading.Lock()
        self._tokens_by_digest: OrderedDict[tuple[bytes, Tokenizer | None], bytes] = OrderedDict()
        self.used_bytes = 0

    def encode(self, text: str, salt: Salt = _NO_SALT) -> bytes:
        """The packed tokens of `text`, with no special tokens added. Chunks cached under another salt are not hit."""
        if salt.tokenizer and not self.can_cut(salt.tokenizer):
            return pack_tokens(salt.tokenizer.encode(text))
        return self._encode(text, salt, self._min_chunk_chars * STRETCH_CHUNKS)

    def can_cut(self, tokenizer: Tokenizer) -> bool:
        """Whether another tokenizer also splits a text at every one of this cache's cuts."""
        if tokenizer not in self._can_cut:
            added = tokenizer.added_tokens
            safe = [token for token in added if token.content in self._cuts and _is_safe_cut(token, added)]
            self._can_cut[tokenizer] = len(safe) == len(self._cuts)
        return self._can_cut[tokenizer]

    def last_cut(self, text: str) -> int:
        """The last position whose sides can be tokenized apart, or -1."""
        return max(map(text.rfind, self._cuts), default=-1)

    def cuts_at(self, text: str, position: int) -> bool:
        return text.startswith(self._cuts, position)

    def _encode(self, text: str, salt: Salt, min_chars: int) -> bytes:
        """Long stretches are remembered whole, and only one that is partly known is cut into chunks."""
        parts = []
        start = 0
        while self._cut:
            match = self._cut.search(text, start + min_chars)
            if match is None:
                break
            parts.append(self._recall(text[start : match.start()], salt, min_chars))
            start = match.start()
        # The end of a prompt is different on the next turn, so it is not worth keeping.
        parts.append(self._encode_anew(text[start:], salt, min_chars))
        return b"".join(parts)

    def _encode_anew(self, text: str, salt: Salt, min_chars: int) -> bytes:
        if min_chars > self._min_chunk_chars:
            return self._encode(text, salt, self._min_chunk_chars)
        return pack_tokens((salt.tokenizer or self._tokenizer).encode(text))

    def _recall(self, chunk: str, salt: Salt, min_chars: int) -> bytes:
        key = self._key(chunk, salt)
        with self._lock:
            tokens = self._tokens_by_digest.get(key)
            if tokens is not None:
                self._tokens_by_digest.move_to_end(key)
                return tokens
        is_partly_known = min_chars > self._min_chunk_chars and self._knows_start(chunk, salt)
        tokens = self._encode_anew(chunk, salt, min_chars if is_partly_known else 0)
        with self._lock:
            if key not in self._tokens_by_digest and _cost_bytes(tokens) <= self._capacity_bytes:
                self._tokens_by_digest[key] = tokens
                self.used_bytes += _cost_bytes(tokens)
                while self.used_bytes > self._capacity_bytes:
                    self.used_bytes -= _cost_bytes(self._tokens_by_digest.popitem(last=False)[1])
        return tokens

    def _knows_start(self, stretch: str, salt: Salt) -> bool:
        match = self._cut.search(stretch, self._min_chunk_chars) if self._cut else None
        return match is not None and self._key(stretch[: match.start()], salt) in self._tokens_by_digest

    def _key(self, chunk: str, salt: Salt) -> tuple[bytes, Tokenizer | None]:
        return self._digest(chunk.encode()) + salt.client, salt.tokenizer


def _cost_bytes(tokens: bytes) -> int:
    return len(tokens) + _ENTRY_OVERHEAD_BYTES


def _is_safe_cut(token: AddedToken, added: Sequence[AddedToken]) -> bool:
    """Whether the tokenizer splits before every occurrence of `token`, whatever stands around it."""
    text = token.content
    if token.normalized or token.single_word or token.lstrip:
        return False
    # To the token before it, the first character must look like the end of the text: that one may swallow
    # whitespace, or match only at the end of a word.
    if text[:1] not in _NON_WORD_CHARS:
        return False
    for other in added:
        if other.content != text and other.content.startswith(text):
            return False
        tails = (other.content[start:] for start in range(1, len(other.content)) if other.content[start] == text[0])
        if any(tail.startswith(text) or text.startswith(tail) for tail in tails):
            return False
    return True
