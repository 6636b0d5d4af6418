"""What a model's folder says about it, in the small files by which an engine chooses a tokenizer and a renderer."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from .model_files import read_config


class ModelFolder(Struct, frozen=True, kw_only=True):
    """The configuration files of one model. One that is absent is empty."""

    hub_name: str  # in lower case; empty for a folder outside the hub's cache
    config: dict[str, Any]
    tokenizer_config: dict[str, Any]
    special_tokens_map: dict[str, Any]
    added_tokens: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "ModelFolder":
        return cls(
            hub_name=_hub_name(folder),
            config=read_config(folder / "config.json"),
            tokenizer_config=read_config(folder / "tokenizer_config.json"),
            special_tokens_map=read_config(folder / "special_tokens_map.json"),
            added_tokens=read_config(folder / "added_tokens.json"),
        )

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type") or "")

    @property
    def declared_class(self) -> str:
        """The tokenizer class that tokenizer_config.json names, if any."""
        return str(self.tokenizer_config.get("tokenizer_class") or "")

    @property
    def has_tokenizer_code(self) -> bool:
        """Whether the model brings a tokenizer class of its own, in Python."""
        classes = self.tokenizer_config.get("auto_map")
        return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)


def _hub_name(folder: Path) -> str:
    """The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT."""
    kind, _, name = folder.parent.parent.name.partition("--")
    return name.replace("--", "/").lower() if kind == "models" else ""
