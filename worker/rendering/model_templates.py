"""A model's chat templates, compiled. Each engine's rules choose among them."""

from pathlib import Path

import jinja2
from msgspec import Struct

from ..protocol.errors import SetupError
from .model_folder import ModelFolder
from .template import ChatTemplate, read_chosen_template, read_processor_source, read_template_sources


class ModelTemplates(Struct, frozen=True, kw_only=True):
    """The tokenizer's templates, and a multimodal processor's. One that `--chat-template` gives replaces them all."""

    named: dict[str, ChatTemplate]
    processor: ChatTemplate | None = None
    is_chosen: bool = False

    @classmethod
    def load(cls, folder: Path, model: ModelFolder, chosen: str | None) -> "ModelTemplates":
        if chosen:
            template = _compiled(read_chosen_template(chosen), "given by --chat-template")
            return cls(named={"default": template}, is_chosen=True)
        origin = f"in {folder}"
        sources = read_template_sources(folder, model.tokenizer_config)
        named = {name: _compiled(text, origin) for name, text in sources.items() if name in ("default", "tool_use")}
        processor_source = read_processor_source(folder) if model.has_processor else None
        return cls(named=named, processor=_compiled(processor_source, origin) if processor_source else None)

    def all(self) -> list[ChatTemplate]:
        return [*self.named.values(), *([self.processor] if self.processor else [])]


def _compiled(source: str, origin: str) -> ChatTemplate:
    try:
        return ChatTemplate(source)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"the chat template {origin} needs repair at line {error.lineno}: {error}") from error
