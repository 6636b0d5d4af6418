"""A cached block, and the token sequence whose pieces blocks hold."""

from array import array
from collections.abc import Iterable

from ..protocol.feed import Tier
from ..protocol.hashing import TOKEN_BYTES, chain_root, hash_block, hash_chain, pack_tokens
from .idle_interval import NEVER_RELEASED


class TokenChain:
    """A request's tokens, with the hash of each full block."""

    __slots__ = ("_root", "block_size", "hashes", "salt", "tokens")

    def __init__(self, tokens: Iterable[int], block_size: int, salt: str | None = None) -> None:
        self.tokens = array("I", tokens)
        self.block_size = block_size
        self.salt = salt or ""
        self._root = chain_root(salt)
        self.hashes = hash_chain(self._root, pack_tokens(self.tokens), block_size * TOKEN_BYTES)

    def append(self, token: int) -> int:
        """Returns the new length."""
        self.tokens.append(token)
        length = len(self.tokens)
        if not length % self.block_size:
            parent = self.hashes[-1] if self.hashes else self._root
            self.hashes.append(hash_block(parent, pack_tokens(self.tokens[-self.block_size :])))
        return length

    def block_tokens(self, index: int) -> "array[int]":
        return self.tokens[index * self.block_size : (index + 1) * self.block_size]


class Block:
    """One full block of KV in the cache. `slot` numbers its place within its tier."""

    __slots__ = ("branches", "hash", "idle_interval", "parent", "refs", "salt", "slot", "tier", "tokens", "used_s")

    def __init__(self, chain: TokenChain, index: int, parent: "Block | None", slot: int, now_s: float) -> None:
        self.hash = chain.hashes[index]
        self.tokens = chain.block_tokens(index)
        self.salt = chain.salt
        self.parent = parent
        self.tier = Tier.DEVICE
        self.slot = slot
        self.refs = 1
        self.used_s = now_s
        self.idle_interval = NEVER_RELEASED  # the latest one
        self.branches = 0  # how many requests have continued from this block with blocks never seen before

    def holds(self, chain: TokenChain, index: int, parent: "Block | None") -> bool:
        """Whether this is block `index` of `chain`. Hashes can be made to collide, so it compares the content."""
        return self.parent is parent and self.salt == chain.salt and self.tokens == chain.block_tokens(index)


class BlockTable:
    """The device slots of one request, in order. Slots are only ever appended."""

    __slots__ = ("blocks", "cacheable", "known_blocks", "ready_blocks", "reuse_count", "slots", "uncached_slots")

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks  # the cached blocks that it refers to: a prefix of its chain
        self.slots = array("i", [block.slot for block in blocks])  # an array, so that a step copies it at once
        self.uncached_slots: list[int] = []  # its own copies of blocks that another request had in use
        self.ready_blocks = 0  # how many leading slots wait for no copy between the tiers
        self.cacheable = True  # false after a hash collision
        self.known_blocks = len(blocks)  # how many leading blocks were cached, or in the eviction history
        self.reuse_count = 0  # how many earlier requests it continues: 2 for a chat's third turn
