"""One request, tokenized for each group of workers that may take it."""

from typing import Any

from msgspec.structs import replace

from worker.protocol.hashing import TOKEN_BYTES, chain_root
from worker.rendering.renderer import Prompt
from worker.rendering.stable_text import stable_text

from ..fleet.catalog import Groups
from ..fleet.pool import TokenizationProfile
from ..scheduling.request import Hasher, TokenizedRequest, Traits

MAX_MATCHED_TEXT_BYTES = 2 << 20
_PLAIN_ROOT = chain_root()


class Variants:
    """Gathers the prompts that each tokenization makes of one body, and then builds the request from them."""

    def __init__(self, fields: dict[str, Any], adapter: str | None, traits: Traits, groups: Groups) -> None:
        salt = fields.get("cache_salt")
        self.groups = groups
        self.prompts: dict[TokenizationProfile, list[Prompt] | None] = {}  # None where the tokens are unknown
        self._fields = fields
        self._salt = salt if isinstance(salt, str) else None
        self._adapter = adapter
        self._traits = traits

    def build(self, hasher: Hasher) -> dict[TokenizationProfile, TokenizedRequest]:
        """Tokenizations that agree share one. The first has the others as its variants."""
        built: dict[TokenizationProfile, TokenizedRequest] = {}
        for tokenization, group in self.groups.items():
            request = self._request(tokenization)
            for earlier in built.values():
                if earlier.prompts == request.prompts and earlier.traits == request.traits:
                    request = earlier
            built[tokenization] = request
            for size in group.block_sizes:  # here, so that a long prompt is hashed off the event loop too
                request.chains(size, hasher)
        first = next(iter(built.values()))
        first.variants = {tokenization: request for tokenization, request in built.items() if request is not first}
        return built

    def _request(self, tokenization: TokenizationProfile) -> TokenizedRequest:
        prompts, traits = self.prompts.get(tokenization), self._traits
        if tokenization.engine.skips_cache(self._fields):
            traits = replace(traits, skips_cache=True)
        if not prompts:
            return self._text_request(traits)
        root = chain_root(self._salt, self._adapter) if self._salt or self._adapter else _PLAIN_ROOT
        true_tokens = prompts[0].token_count if prompts[0].rest else None
        return TokenizedRequest([prompt.tokens + prompt.rest for prompt in prompts], root, traits, true_tokens)

    def _text_request(self, traits: Traits) -> TokenizedRequest:
        """Four bytes stand for a token."""
        text = stable_text(self._fields)[:MAX_MATCHED_TEXT_BYTES]
        pieces = text.ljust(-(-len(text) // TOKEN_BYTES) * TOKEN_BYTES)
        return TokenizedRequest([pieces], chain_root(self._salt, f"text:{self._adapter}"), traits, true_tokens=0)
