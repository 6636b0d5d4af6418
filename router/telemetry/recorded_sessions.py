"""Finds the conversations in recorded traffic, by their prefixes alone."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from msgspec import Struct

from worker.protocol.hashing import TOKEN_BYTES, hash_block

OPEN_TURNS = 65_536  # the oldest is forgotten first
# A template may end a prompt with tokens that the next turn lacks, such as an empty thinking block.
SUFFIX_TOKENS = 8


class Turn(Struct):
    """A request whose reply has ended, and that nothing has continued yet."""

    session_id: int
    tokens: int
    end_s: float
    last_block: int  # the hash of the last full block of its stem


class RecordedSessions:
    """A request continues an earlier one if it came after that one's reply, is longer, and starts with its stem.

    A stem is a prompt without its last few tokens. Sharing a system prompt or a document is therefore not enough.
    Each request is continued once, so a second branch from it is a new session.
    """

    def __init__(self, block_size: int) -> None:
        self._block_bytes = block_size * TOKEN_BYTES
        self._turns: OrderedDict[int, Turn] = OrderedDict()  # by the hash of the stem
        self._last_blocks: Counter[int] = Counter()

    def take_previous(self, prompt: bytes, hashes: Sequence[int], arrival_s: float) -> Turn | None:
        """The longest turn that this one continues. `hashes` is the chain's root, and then one for each full block."""
        for blocks in reversed(range(len(hashes))):
            if hashes[blocks] not in self._last_blocks:
                continue
            start = blocks * self._block_bytes
            for end in reversed(range(start, min(len(prompt), start + self._block_bytes), TOKEN_BYTES)):
                stem = hash_block(hashes[blocks], prompt[start:end])
                turn = self._turns.get(stem)
                if turn and turn.end_s <= arrival_s and turn.tokens < len(prompt) // TOKEN_BYTES:
                    self._forget(stem)
                    return turn
        return None

    def add(self, prompt: bytes, hashes: Sequence[int], session_id: int, end_s: float) -> None:
        end = len(prompt) - SUFFIX_TOKENS * TOKEN_BYTES
        if end < SUFFIX_TOKENS * TOKEN_BYTES:  # so short a stem would start unrelated prompts
            return
        blocks = end // self._block_bytes
        stem = hash_block(hashes[blocks], prompt[blocks * self._block_bytes : end])
        if stem in self._turns:
            self._forget(stem)
        self._turns[stem] = Turn(session_id, len(prompt) // TOKEN_BYTES, end_s, hashes[blocks])
        self._last_blocks[hashes[blocks]] += 1
        if len(self._turns) > OPEN_TURNS:
            self._forget(next(iter(self._turns)))

    def _forget(self, stem: int) -> None:
        last_block = self._turns.pop(stem).last_block
        self._last_blocks[last_block] -= 1
        if not self._last_blocks[last_block]:
            del self._last_blocks[last_block]
