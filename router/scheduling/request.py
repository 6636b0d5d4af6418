"""A request as scheduling sees it: tokens and their block hashes, and nothing that a live router could not know."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from worker.protocol.hashing import TOKEN_BYTES, hash_chain, hittable_blocks

Hasher = Callable[[int, bytes, int], Sequence[int]]


class Priority(IntEnum):
    INTERACTIVE = 0
    STANDARD = 1
    BATCH = 2


class StoredId(Struct, frozen=True):
    """Names something that an engine has stored, such as a response or a video job."""

    collection: str
    id: str


class StoredUse(Struct, frozen=True):
    """What one request has to do with stored things."""

    collection: str = ""  # of the ids in its reply, if those are of stored things
    named: tuple[StoredId, ...] = ()  # what it reads, continues or deletes
    creates: bool = False
    starts_job: bool = False  # so it must not reach a worker twice
    lists: bool = False


NO_USE = StoredUse()


class Chain(Struct):
    """One prompt at one block size."""

    hashes: Sequence[int]  # of every full block
    hittable: int  # how many of them can be hits
    tokens: int


class Traits(Struct, frozen=True, omit_defaults=True):
    """What a request says of itself beside its prompt."""

    streamed: bool = True  # whether the router will see its first token
    conversation: int | None = None  # the same on each turn
    session: int | None = None
    strict: bool = False  # only the session's worker can serve it
    max_tokens: float = math.inf  # the client's own limit on the output
    choices: int = 1  # how many answers its reply has
    tenant: str = ""
    skips_cache: bool = False  # the engine computes the whole prompt, whatever it holds
    model: str | None = None
    priority: Priority = Priority.STANDARD
    rank: str | None = None  # the data-parallel rank that its client has chosen
    stored: StoredUse = NO_USE
    beams: bool = False  # it asks for a beam search
    pins: bool = False  # it asks for its prefix to be pinned


class TokenizedRequest:
    """`prompts` are packed tokens: several for a batch, none for a call that is placed by load alone.

    With `true_tokens`, only so many are an engine's tokens. The rest stand for text or images, and match no feed.
    """

    __slots__ = ("failed_policy", "hashed", "key", "prompts", "root", "tokens", "traits", "true_tokens", "variants")

    def __init__(
        self, prompts: list[bytes], root: int, traits: Traits | None = None, true_tokens: int | None = None
    ) -> None:
        self.prompts = prompts
        self.root = root
        self.traits = traits or Traits()
        self.tokens = sum(map(len, prompts)) // TOKEN_BYTES
        self.true_tokens = self.tokens if true_tokens is None else true_tokens
        # The same request, for each tokenization profile that makes other tokens of it.
        self.variants: Mapping[Any, TokenizedRequest] = {}
        # Breaks ties, in the same way on every router.
        self.key = xxh3_64_intdigest(prompts[0][-1024:], root ^ self.tokens) if prompts else root
        self.hashed: dict[int, list[Chain]] = {}  # by block size
        self.failed_policy = False  # whether a user's policy has failed on it, so that the default decides

    @property
    def rendered(self) -> bool:
        return self.true_tokens > 0 or not self.prompts

    @property
    def exact(self) -> bool:
        """Whether a feed can list all of it."""
        return self.true_tokens == self.tokens

    def set_traits(self, traits: Traits) -> None:
        for each in (self, *self.variants.values()):
            each.traits = traits

    def set_unmatched(self) -> None:
        """For a request whose hashes have turned out wrong. It then matches no block, and no hit is predicted."""
        for each in {self, *self.variants.values()}:
            each.root = xxh3_64_intdigest(b"unmatched", each.root)
            each.hashed = {}
            each.true_tokens = 0

    def chains(self, block_size: int, hasher: Hasher = hash_chain) -> list[Chain]:
        chains = self.hashed.get(block_size)
        if chains is None:
            block_bytes = block_size * TOKEN_BYTES
            chains = self.set_hashes(block_size, [hasher(self.root, prompt, block_bytes) for prompt in self.prompts])
        return chains

    def set_hashes(self, block_size: int, hashes: list[Sequence[int]]) -> list[Chain]:
        """`hashes` has those of each prompt."""
        chains = self.hashed[block_size] = []
        for prompt, own in zip(self.prompts, hashes, strict=True):
            tokens = len(prompt) // TOKEN_BYTES
            hittable = 0 if self.traits.skips_cache else hittable_blocks(tokens, block_size)
            chains.append(Chain(own, hittable, tokens))
        return chains

    # The rest is what `warmroute.PolicyRequest` promises a user's policy.

    @property
    def prompt_tokens(self) -> int:
        return self.tokens

    @property
    def max_tokens(self) -> int | None:
        return None if self.traits.max_tokens == math.inf else int(self.traits.max_tokens)

    @property
    def model(self) -> str | None:
        return self.traits.model

    @property
    def tenant(self) -> str | None:
        return self.traits.tenant or None

    @property
    def priority(self) -> str:
        return self.traits.priority.name.lower()

    @property
    def streamed(self) -> bool:
        return self.traits.streamed

    @property
    def conversation(self) -> int:
        return self.traits.conversation or self.key

    def block_hashes(self, block_size: int) -> Sequence[int]:
        return self.chains(block_size)[0].hashes if self.prompts else ()
