"""The model that a worker serves, as its routes see it."""

import asyncio
import logging
from array import array
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field, structs

from ..engine.engine import Engine, EngineParts
from ..engine.loop import StepObserver
from ..engine.plan import Runner
from ..files.text_files import load_text
from ..protocol.errors import RequestError, SetupError
from ..protocol.hashing import unpack_tokens
from ..rendering.renderer import Renderer
from ..rendering.rules import OWN_RULES
from .mailbox import Mailbox
from .options import Defaults
from .reasoning import CLOSE_THOUGHT
from .tool_calls import detect_format

if TYPE_CHECKING:
    from .constraints import GrammarCompiler

log = logging.getLogger("warmroute.worker")

MAX_BATCH_PROMPTS = 1024


class ReplyStyle(Struct, frozen=True):
    """How a model is sampled, and how what it writes is read."""

    tool_format: str | None = None
    reasons: bool = False
    defaults: Defaults = field(default_factory=Defaults)
    grammars: "GrammarCompiler | None" = None  # None if the tokenizer allows no constrained output

    @classmethod
    def of(
        cls,
        folder: Path,
        renderer: Renderer,
        runner: Runner,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        generation_config: bool = True,
    ) -> "ReplyStyle":
        from .constraints import GrammarCompiler  # benchmarks.gpu_check serves without llguidance

        tool_format = {"auto": detect_format(renderer.tokenizer), "none": None}.get(tool_call_parser, tool_call_parser)
        templates = renderer.chat_model(OWN_RULES).templates.values()
        reasons = reasoning_parser == "think" or (
            reasoning_parser == "auto" and any(each.mentions(CLOSE_THOUGHT) for each in templates)
        )
        defaults = Defaults.read(folder) if generation_config else Defaults()
        if defaults != Defaults():
            log.info("generation_config.json gives requests these defaults: %s", structs.asdict(defaults))
        definition = load_text(folder / "tokenizer.json")
        try:
            ends = end_token_ids(renderer, runner)
            grammars = GrammarCompiler(definition, renderer.tokenizer, runner.vocab_size, ends, tool_format)
        except SetupError as error:
            log.warning("requests for constrained output will be refused, since %s", error)
            grammars = None
        return cls(tool_format, reasons, defaults, grammars)


def end_token_ids(renderer: Renderer, runner: Runner) -> frozenset[int]:
    named = runner.eos_token_ids | {renderer.eos_token_id}
    return frozenset(token for token in named if token is not None and 0 <= token < runner.vocab_size)


class ServedModel(Struct):
    """The running engine, with the tokenizer, names and options that the routes need beside it."""

    engine: Engine
    renderer: Renderer
    names: tuple[str, ...]
    request_pins: bool = True
    style: ReplyStyle = field(default_factory=ReplyStyle)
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
    style: ReplyStyle

    def start(self, observer: StepObserver) -> ServedModel:
        engine = Engine(self.parts.runner, self.parts.pool, self.parts.limits, observer)
        renderer = self.renderer.within(self.parts.runner.max_context_tokens)
        return ServedModel(engine, renderer, self.names, self.request_pins, self.style)
