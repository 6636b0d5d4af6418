"""Takes catalogs and tokenized requests from one process to another. A tokenization goes as a number."""

import itertools
from collections.abc import Callable, Hashable

from msgspec.structs import replace

from worker.engines import profile_of
from worker.protocol.hashing import pack_hashes, unpack_hashes
from worker.rendering.renderer import Renderer

from ..fleet.catalog import Catalog
from ..fleet.pool import TokenizationProfile
from ..fleet.pools import RendererSource, load_renderer
from ..scheduling.request import TokenizedRequest
from .messages import NewCatalog, Tokenization, Variant

UNKNOWN = -1
KEPT = 256  # those that have left the catalog are kept for a while, for the requests that are on their way


class Tokenizations:
    """The numbers that the supervisor has given out, in either process."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._profiles: dict[int, TokenizationProfile] = {}
        self._counter = itertools.count()
        self._renderers: dict[RendererSource, Renderer | None] = {}

    def number_of(self, profile: Hashable) -> int:
        return self._numbers.get(profile, UNKNOWN)

    def profile_of(self, number: Hashable) -> TokenizationProfile | None:
        return self._profiles.get(number) if isinstance(number, int) else None

    def pack_catalog(self, catalog: Catalog, source_of: Callable[[Renderer], RendererSource | None]) -> NewCatalog:
        message = NewCatalog(replace(catalog, by_model={}), {}, [])
        for model, groups in catalog.by_model.items():
            for profile, group in groups.items():
                number = self._numbers[profile] if profile in self._numbers else next(self._counter)
                self._keep(number, profile)
                source = source_of(profile.renderer) if profile.renderer else None
                message.tokenizations[number] = Tokenization(source, profile.engine.name, profile.asked)
                message.groups.append((model, number, group))
        return message

    def load_renderers(self, message: NewCatalog) -> None:
        """Reads files, so call it on a thread, before `unpack_catalog`. Raises SetupError."""
        sources = {each.renderer for each in message.tokenizations.values() if each.renderer}
        loaded = self._renderers
        self._renderers = {source: loaded[source] if source in loaded else load_renderer(source) for source in sources}

    def unpack_catalog(self, message: NewCatalog) -> Catalog:
        for number, each in message.tokenizations.items():
            renderer = self._renderers[each.renderer] if each.renderer else None
            self._keep(number, TokenizationProfile(renderer, profile_of(each.engine), each.asked))
        for model, number, group in message.groups:
            message.catalog.by_model.setdefault(model, {})[self._profiles[number]] = group
        return message.catalog

    def pack_request(self, tokenized: TokenizedRequest) -> list[Variant]:
        """The first is the request itself."""
        numbers: dict[TokenizedRequest, list[int]] = {tokenized: []}
        for profile, variant in tokenized.variants.items():
            numbers.setdefault(variant, []).append(self.number_of(profile))
        return [
            Variant(served, each.prompts, each.root, each.true_tokens, each.traits, _packed_hashes(each))
            for each, served in numbers.items()
        ]

    def unpack_request(self, variants: list[Variant]) -> TokenizedRequest:
        tokenized, *others = map(_unpacked, variants)
        tokenized.variants = {
            self._profiles[number]: other
            for other, variant in zip(others, variants[1:], strict=True)
            for number in variant.tokenizations
            if number in self._profiles
        }
        return tokenized

    def _keep(self, number: int, profile: TokenizationProfile) -> None:
        self._profiles.pop(number, None)
        self._profiles[number] = profile
        self._numbers[profile] = number
        if len(self._profiles) > KEPT:
            oldest = next(iter(self._profiles))
            if self._numbers.get(self._profiles[oldest]) == oldest:
                del self._numbers[self._profiles[oldest]]
            del self._profiles[oldest]


def _packed_hashes(tokenized: TokenizedRequest) -> dict[int, list[bytes]]:
    return {size: [pack_hashes(chain.hashes) for chain in chains] for size, chains in tokenized.hashed.items()}


def _unpacked(variant: Variant) -> TokenizedRequest:
    tokenized = TokenizedRequest(variant.prompts, variant.root, variant.traits, variant.true_tokens)
    for block_size, packed in variant.hashes.items():
        tokenized.set_hashes(block_size, [unpack_hashes(each) for each in packed])
    return tokenized
