"""How a stock engine describes its cache, as a sidecar needs to know it."""

from msgspec import Struct


class CacheRules(Struct, frozen=True, kw_only=True):
    # A radix cache holds each page once and drops leaves first, so its small pages can be grouped into blocks.
    radix: bool
