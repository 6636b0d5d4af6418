"""How SGLang describes its cache."""

from ..cache_rules import CacheRules

CACHE_RULES = CacheRules(radix=True)
