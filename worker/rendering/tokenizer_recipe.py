"""All that makes a tokenizer but its vocabulary, as transformers 5 derives it from a model's files.

Engines do not take tokenizer.json as it is. SmolLM2's file splits digits off first and its class does not, so two
newlines before a digit are one token by the file and two by the class.
"""

from typing import Any

from msgspec import Struct

from .added_tokens import AddedToken, added_token, listed_tokens, special_tokens, tokens_to_add
from .model_folder import ModelFolder
from .tokenizer_classes import Part, TokenizerClass, tokenizer_class

VOCABULARY_KEYS = ("vocab", "merges")


class Recipe(Struct, frozen=True, kw_only=True):
    """Equal recipes give equal tokens, so engines that agree on one share a tokenizer."""

    normalizer: Part | None
    pre_tokenizer: Part | None
    model: Part  # without its vocabulary
    post_processor: Part | None
    decoder: Part | None
    kept_tokens: dict[int, AddedToken]  # with the ids that tokenizer.json gives them
    added_tokens: list[AddedToken]  # each takes its id in the vocabulary, or else the next free one
    special_tokens: dict[str, str]
    adds_bos: bool | None = None  # unless None, this replaces the post-processor


def recipe_of_file(definition: dict[str, Any]) -> Recipe:
    """Exactly what tokenizer.json says."""
    return Recipe(
        normalizer=definition.get("normalizer"),
        pre_tokenizer=definition.get("pre_tokenizer"),
        model={key: value for key, value in definition["model"].items() if key not in VOCABULARY_KEYS},
        post_processor=definition.get("post_processor"),
        decoder=definition.get("decoder"),
        kept_tokens={token["id"]: added_token(token) for token in definition.get("added_tokens", ())},
        added_tokens=[],
        special_tokens={},
    )


def recipe_of_class(name: str, model: ModelFolder, file: Recipe) -> Recipe:
    """What the transformers class of that `name` makes of the model's files."""
    rebuilt = tokenizer_class(name, model.tokenizer_config) if file.model.get("type", "BPE") == "BPE" else None
    special = special_tokens(model, rebuilt.default_tokens if rebuilt else {})
    texts = {name: token.content for name, token in special.named.items()}
    kept = {} if rebuilt else file.kept_tokens
    added = tokens_to_add(list(kept.values()), listed_tokens(model, file.kept_tokens, special), special)
    if rebuilt and rebuilt.resets_special_tokens:
        added += [AddedToken(token.content) for token in special.all()]
    parts = rebuilt or file
    return Recipe(
        normalizer=parts.normalizer,
        pre_tokenizer=parts.pre_tokenizer,
        model=_bpe_options(rebuilt, texts.get("unk_token")) if rebuilt else file.model,
        post_processor=file.post_processor,
        decoder=parts.decoder,
        kept_tokens=kept,
        added_tokens=added,
        special_tokens=texts,
        adds_bos=parts.adds_bos,
    )


def _bpe_options(rebuilt: TokenizerClass, unk_token: str | None) -> Part:
    return {
        "type": "BPE",
        "unk_token": unk_token if rebuilt.uses_unk else None,
        "fuse_unk": rebuilt.byte_fallback,
        "byte_fallback": rebuilt.byte_fallback,
    }
