"""The tokenizers of one model: one for each recipe that an engine follows."""

import threading
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from ..protocol.errors import SetupError
from .model_folder import ModelFolder
from .rules import OWN_RULES, ChatRules
from .tokenizer import Tokenizer
from .tokenizer_recipe import VOCABULARY_KEYS, Recipe, recipe_of_file


class EngineTokenizer(msgspec.Struct, frozen=True):
    """A tokenizer, and the recipe that it was built from."""

    recipe: Recipe
    tokenizer: Tokenizer


class ModelTokenizers:
    """Thread-safe. A tokenizer is built when an engine first needs it, unless another engine's is the same."""

    def __init__(self, model: ModelFolder, definition: dict[str, Any]) -> None:
        self._model = model
        self._file = recipe_of_file(definition)
        bpe = definition["model"]
        self._vocabulary = {key: msgspec.Raw(msgspec.json.encode(bpe[key])) for key in VOCABULARY_KEYS if key in bpe}
        self._lock = threading.Lock()
        self._by_rules: dict[ChatRules, EngineTokenizer] = {}
        self.own = self.of(OWN_RULES)

    @classmethod
    def load(cls, folder: Path, model: ModelFolder, definition: dict[str, Any]) -> "ModelTokenizers":
        try:
            return cls(model, definition)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            reason = f"no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            path = folder / "tokenizer.json"
            raise SetupError(f"{path} is not a usable tokenizer ({reason}): download it again") from error

    def of(self, rules: ChatRules) -> EngineTokenizer:
        if rules not in self._by_rules:
            with self._lock:
                if rules not in self._by_rules:
                    self._by_rules[rules] = self._shared(rules.tokenizer_recipe(self._model, self._file))
        return self._by_rules[rules]

    def _shared(self, recipe: Recipe) -> EngineTokenizer:
        for built in self._by_rules.values():
            if built.recipe == recipe:
                return built
        return EngineTokenizer(recipe, self._build(recipe))

    def _build(self, recipe: Recipe) -> Tokenizer:
        definition = {
            "version": "1.0",
            "added_tokens": [{"id": token_id} | asdict(token) for token_id, token in recipe.kept_tokens.items()],
            "normalizer": recipe.normalizer,
            "pre_tokenizer": recipe.pre_tokenizer,
            "model": recipe.model | self._vocabulary,
            "post_processor": recipe.post_processor if recipe.adds_bos is None else None,
            "decoder": recipe.decoder,
        }
        bos = recipe.special_tokens.get("bos_token") if recipe.adds_bos else None
        return Tokenizer(msgspec.json.encode(definition).decode(), recipe.added_tokens, bos)
