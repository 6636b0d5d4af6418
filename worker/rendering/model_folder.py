"""What a model's folder says about it, in the small files by which an engine chooses a tokenizer and a renderer."""

from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from msgspec import Struct

from .model_files import file_names, hub_name, read_config


class ModelFolder(Struct, frozen=True, kw_only=True):
    """The configuration files of one model. One that is absent is empty."""

    hub_name: str  # in lower case; empty for a folder outside the hub's cache
    file_names: frozenset[str]  # with those that the hub has and that were not downloaded
    config: dict[str, Any]
    tokenizer_config: dict[str, Any]
    special_tokens_map: dict[str, Any]
    added_tokens: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "ModelFolder":
        return cls(
            hub_name=hub_name(folder).lower(),
            file_names=file_names(folder),
            config=read_config(folder / "config.json"),
            tokenizer_config=read_config(folder / "tokenizer_config.json"),
            special_tokens_map=read_config(folder / "special_tokens_map.json"),
            added_tokens=read_config(folder / "added_tokens.json"),
        )

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type") or "")

    @property
    def architecture(self) -> str:
        names = self.config.get("architectures")
        return str(names[0]) if names and isinstance(names, list) else ""

    @property
    def has_processor(self) -> bool:
        """Whether transformers loads a multimodal processor for it, and not only a tokenizer."""
        return self.has_file("preprocessor_config.json", "processor_config.json")

    def has_file(self, *patterns: str) -> bool:
        return any(fnmatch(name, pattern) for pattern in patterns for name in self.file_names)

    @property
    def declared_class(self) -> str:
        """The tokenizer class that tokenizer_config.json names, if any."""
        return str(self.tokenizer_config.get("tokenizer_class") or "")

    @property
    def has_tokenizer_code(self) -> bool:
        """Whether the model brings a tokenizer class of its own, in Python."""
        classes = self.tokenizer_config.get("auto_map")
        return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)
