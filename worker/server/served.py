"""The model that a worker serves, as its routes see it."""

import asyncio
from array import array
from typing import Any

from msgspec import Struct, field

from ..engine.engine import Engine, EngineParts
from ..engine.loop import StepObserver
from ..protocol.errors import RequestError
from ..protocol.hashing import unpack_tokens
from ..rendering.renderer import Renderer
from ..rendering.rules import OWN_RULES
from .mailbox import Mailbox

MAX_BATCH_PROMPTS = 1024


class ServedModel(Struct):
    """The running engine, with the tokenizer, names and options that the routes need beside it."""

    engine: Engine
    renderer: Renderer
    names: tuple[str, ...]
    request_pins: bool = True
    tool_format: str | None = None
    mailbox: Mailbox = field(default_factory=Mailbox)

    @property
    def max_context_tokens(self) -> int:
        return self.engine.runner.max_context_tokens

    @property
    def shows_tools(self) -> bool:
        template = OWN_RULES.template(self.renderer.chat_model(OWN_RULES), has_tools=True)
        return template is not None and "tools" in template.source

    def check_name(self, name: str | None) -> str:
        if name and name not in self.names:
            raise RequestError(
                f"the model {name!r} is not served here; this worker serves {', '.join(self.names)}",
                status=404,
                code="model_not_found",
                param="model",
            )
        return name or self.names[0]

    async def prompts(self, body: dict[str, Any], chat: bool | None = None) -> list["array[int]"]:
        """Renders on a thread, so that a long prompt stalls no stream. Without `chat`, the body's fields decide."""
        as_chat = "messages" in body if chat is None else chat
        batch = None if as_chat else body.get("prompt")
        if isinstance(batch, list) and len(batch) > MAX_BATCH_PROMPTS and isinstance(batch[0], str | list):
            raise RequestError(f"a batch holds at most {MAX_BATCH_PROMPTS} prompts", param="prompt")

        def render() -> list["array[int]"]:
            prompts = [self.renderer.chat(body)] if as_chat else self.renderer.completion(body)
            return [unpack_tokens(prompt.tokens) for prompt in prompts]

        return await asyncio.to_thread(render)


class LoadedModel(Struct):
    """A `ServedModel` whose engine has not started. The engine needs the feed, and the feed needs an event loop."""

    parts: EngineParts
    renderer: Renderer
    names: tuple[str, ...]
    request_pins: bool
    tool_format: str | None

    def start(self, observer: StepObserver) -> ServedModel:
        engine = Engine(self.parts.runner, self.parts.pool, self.parts.limits, observer)
        renderer = self.renderer.within(self.parts.runner.max_context_tokens)
        return ServedModel(engine, renderer, self.names, self.request_pins, self.tool_format)
