"""A short name for a model's tokenizer files and templates, by which a router and a worker see that theirs agree.

Processes of different releases compare it, so what it covers and how it is computed must never change.
"""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import msgspec

from .model_folder import ModelFolder


def fingerprint_of(model: ModelFolder, definition: dict[str, Any], sources: Mapping[str, str]) -> str:
    """Covers what tokenizer.json (`definition`) and the templates mean, and not how the files spell it."""
    tokenizer = {key: value for key, value in definition.items() if key not in ("padding", "truncation")}
    bpe = tokenizer["model"]
    if "merges" in bpe:
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]]
        tokenizer["model"] = bpe | {"merges": merges}
    # Jinja drops one newline at the end of a template.
    templates = {name: source.removesuffix("\n") for name, source in sources.items()}
    meaning = msgspec.json.encode([tokenizer, templates, _named_tokens(model)], order="sorted")
    return blake2b(meaning, digest_size=8).hexdigest()


def _named_tokens(model: ModelFolder) -> dict[str, str]:
    """`bos_token` and the like, as far as the files name them: a class's defaults are left out."""
    config = model.tokenizer_config
    if "added_tokens_decoder" not in config:
        config = config | model.special_tokens_map
    extra = config.get("extra_special_tokens")
    if isinstance(extra, dict):
        config = config | extra
    tokens = {name: value for name, value in config.items() if name.endswith("_token")}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
