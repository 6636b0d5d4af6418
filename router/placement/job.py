"""A request as placement sees it: tokens and their block hashes, and nothing that a live router could not know."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from worker.protocol.hashing import TOKEN_BYTES, hash_chain, hittable_blocks

Hasher = Callable[[int, bytes, int], Sequence[int]]


class Chain(Struct):
    """One prompt at one block size."""

    hashes: Sequence[int]  # of every full block
    hittable: int  # how many of them can be hits
    tokens: int


class Traits(Struct, frozen=True):
    """What a request says of itself beside its prompt."""

    streamed: bool = True  # whether the router will see its first token
    conversation: int | None = None  # the same on each turn
    session: int | None = None
    strict: bool = False  # only the session's worker can serve it
    max_tokens: float = math.inf  # the client's own limit on the output
    tenant: str = ""
    skips_cache: bool = False  # the engine computes the whole prompt, whatever it holds


class Job:
    """`prompts` are packed tokens: several for a batch, none for a call that is placed by load alone.

    With `true_tokens`, only so many are an engine's tokens. The rest stand for text or images, and match no feed.
    """

    __slots__ = ("_chains", "key", "prompts", "root", "tokens", "traits", "true_tokens", "variants")

    def __init__(
        self, prompts: list[bytes], root: int, traits: Traits | None = None, true_tokens: int | None = None
    ) -> None:
        self.prompts = prompts
        self.root = root
        self.traits = traits or Traits()
        self.tokens = sum(map(len, prompts)) // TOKEN_BYTES
        self.true_tokens = self.tokens if true_tokens is None else true_tokens
        self.variants: Mapping[Any, Job] = {}  # the same request, by the dialects that tokenize it otherwise
        # Breaks ties, in the same way on every router.
        self.key = xxh3_64_intdigest(prompts[0][-1024:], root ^ self.tokens) if prompts else root
        self._chains: dict[int, list[Chain]] = {}

    @property
    def rendered(self) -> bool:
        return self.true_tokens > 0 or not self.prompts

    @property
    def exact(self) -> bool:
        """Whether a feed can list all of it."""
        return self.true_tokens == self.tokens

    def chains(self, block_size: int, hasher: Hasher = hash_chain) -> list[Chain]:
        chains = self._chains.get(block_size)
        if chains is None:
            chains = self._chains[block_size] = [self._chain(prompt, block_size, hasher) for prompt in self.prompts]
        return chains

    def _chain(self, prompt: bytes, block_size: int, hasher: Hasher) -> Chain:
        tokens = len(prompt) // TOKEN_BYTES
        hittable = 0 if self.traits.skips_cache else hittable_blocks(tokens, block_size)
        return Chain(hasher(self.root, prompt, block_size * TOKEN_BYTES), hittable, tokens)
