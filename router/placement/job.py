"""A request as placement sees it: tokens and their block hashes, and nothing that a live router could not know."""

import math

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from worker.protocol.hashing import TOKEN_BYTES, hash_chain, hittable_blocks


class Chain(Struct):
    """One prompt at one block size."""

    hashes: list[int]  # of every full block
    hittable: int  # how many of them can be hits
    tokens: int


class Job:
    """`prompts` are packed tokens: several for a batch, none for a call that is placed by load alone.

    Unless `rendered`, they are the request's text cut into token-sized pieces, and match no worker's feed.
    """

    __slots__ = (
        "_chains",
        "conversation",
        "key",
        "max_tokens",
        "prompts",
        "rendered",
        "root",
        "session",
        "streamed",
        "tokens",
    )

    def __init__(
        self,
        prompts: list[bytes],
        root: int,
        *,
        rendered: bool = True,
        streamed: bool = True,
        conversation: int | None = None,
        session: int | None = None,
        max_tokens: float = math.inf,
    ) -> None:
        self.prompts = prompts
        self.root = root
        self.session = session
        self.max_tokens = max_tokens  # the client's own limit on the output
        self.rendered = rendered
        self.streamed = streamed  # whether the router will see its first token
        self.tokens = sum(map(len, prompts)) // TOKEN_BYTES
        # Breaks ties, in the same way on every router.
        self.key = xxh3_64_intdigest(prompts[0][-1024:], root ^ self.tokens) if prompts else root
        self.conversation = self.key if conversation is None else conversation  # the same on each turn
        self._chains: dict[int, list[Chain]] = {}

    def chains(self, block_size: int) -> list[Chain]:
        chains = self._chains.get(block_size)
        if chains is None:
            chains = self._chains[block_size] = [self._chain(prompt, block_size) for prompt in self.prompts]
        return chains

    def _chain(self, prompt: bytes, block_size: int) -> Chain:
        tokens = len(prompt) // TOKEN_BYTES
        return Chain(
            hash_chain(self.root, prompt, block_size * TOKEN_BYTES), hittable_blocks(tokens, block_size), tokens
        )
