"""The tokens that are matched in a text before it is split, as transformers collects them from a model's files."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .model_folder import ModelFolder

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class AddedToken(Struct, frozen=True):
    """A token's text and how it is matched. The defaults are those of a special token that is given as a string."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True


class SpecialTokens(Struct, frozen=True):
    """The special tokens that the configuration names, whether or not it also lists them with an id."""

    named: dict[str, AddedToken]  # `bos_token` and the like, which templates see
    extra: list[AddedToken]

    def all(self) -> list[AddedToken]:
        return [*self.named.values(), *self.extra]


def added_token(spelling: str | Mapping[str, Any]) -> AddedToken:
    if isinstance(spelling, str):
        return AddedToken(spelling)
    special = bool(spelling.get("special"))
    flags = {name: bool(spelling.get(name)) for name in ("single_word", "lstrip", "rstrip")}
    return AddedToken(spelling["content"], **flags, normalized=spelling.get("normalized", not special), special=special)


def special_tokens(model: ModelFolder, defaults: Mapping[str, str]) -> SpecialTokens:
    """special_tokens_map.json counts only beside an old tokenizer_config.json. A null removes a default."""
    settings: dict[str, Any] = dict.fromkeys(_STANDARD_NAMES) | dict(defaults) | model.tokenizer_config
    if "added_tokens_decoder" not in model.tokenizer_config:
        settings |= model.special_tokens_map
    extra = settings.get("extra_special_tokens")
    if isinstance(extra, dict):
        settings |= extra
    if not extra:
        extra = model.tokenizer_config.get("additional_special_tokens") or settings.get("additional_special_tokens")
    spellings = {name: value for name, value in settings.items() if name.endswith("_token")}
    named = {name: added_token(value) for name, value in spellings.items() if value and isinstance(value, str | dict)}
    return SpecialTokens(named, [added_token(value) for value in extra] if isinstance(extra, list) else [])


def listed_tokens(model: ModelFolder, in_file: Mapping[int, AddedToken], special: SpecialTokens) -> list[AddedToken]:
    """In the order of their ids. A list in tokenizer_config.json replaces that `in_file`, in tokenizer.json."""
    listed = model.tokenizer_config.get("added_tokens_decoder")
    if listed is not None:
        by_id = {int(token_id): added_token(spelling) for token_id, spelling in listed.items()}
    else:
        special_texts = {token.content for token in special.all()}
        by_id = {
            token_id: AddedToken(text, normalized=text not in special_texts, special=text in special_texts)
            for text, token_id in model.added_tokens.items()
        }
        by_id |= in_file
    return [by_id[token_id] for token_id in sorted(by_id)]


def tokens_to_add(present: list[AddedToken], listed: list[AddedToken], special: SpecialTokens) -> list[AddedToken]:
    """For a tokenizer that has the `present` ones: those listed with other flags, then the special ones it lacks."""
    unchanged = set(present)
    tokens = [token for token in listed if token not in unchanged]
    known = {token.content for token in (*present, *tokens)}
    tokens += [token for token in special.all() if token.content not in known]
    named = {token.content for token in special.named.values()}
    return [replace(token, special=True) if token.content in named else token for token in tokens]
