"""How vLLM renders a request."""

import functools
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ...protocol.errors import RequestError
from ...rendering.chat import CHAT, MESSAGES, RESPONSES, Chat, ChatModel, Message
from ...rendering.model_folder import ModelFolder
from ...rendering.rules import ChatRules
from ...rendering.tokenizer_choice import GENERIC_CLASS, foreign_tokenizer
from ...rendering.tokenizer_recipe import Recipe, recipe_of_class
from ...rendering.unrenderable import not_renderable
from .from_messages import chat_of_messages
from .from_responses import chat_of_response
from .renderers import own_renderer, uses_harmony

if TYPE_CHECKING:
    from ...rendering.renderer import Renderer
    from ...rendering.template import ChatTemplate

_GENERIC_TOKENIZER_TYPES = ("internlm2", "step3_vl", "step3p7", "step5", "step5_vl", "unlimited-ocr", "unlimited_ocr")
_THINKING_EFFORTS = ("low", "medium", "high", "xhigh", "max")


class VllmRules(ChatRules):
    """The rules of vLLM 0.36 with transformers 5.27. Our own worker follows most of them."""

    is_stock = True

    def tokenizer_recipe(self, folder: ModelFolder, file: Recipe) -> Recipe:
        if folder.model_type in _GENERIC_TOKENIZER_TYPES:
            return recipe_of_class(GENERIC_CLASS, folder, file)
        return super().tokenizer_recipe(folder, file)

    def needs_engine(self, model: ChatModel) -> str | None:
        return own_renderer(model.folder) or foreign_tokenizer(model.folder) or super().needs_engine(model)

    def template(self, model: ChatModel, *, has_tools: bool) -> "ChatTemplate | None":
        if model.processor_template and not has_tools:
            return model.processor_template
        return super().template(model, has_tools=has_tools)

    def convert(self, path: str, body: dict[str, Any], model: ChatModel | None) -> dict[str, Any]:
        if path == MESSAGES:
            keeps_late_system = self._keeps_late_system(model)
            return chat_of_messages(body, keeps_late_system=keeps_late_system, least_effort=_least_effort(model))
        if path != RESPONSES:
            return super().convert(path, body, model)
        if model and uses_harmony(model.folder):
            raise not_renderable("vLLM makes no chat of a Responses request for gpt-oss.", None)
        return chat_of_response(body)

    def chat_body(self, path: str, body: dict[str, Any], renderer: "Renderer | None") -> dict[str, Any]:
        chat = super().chat_body(path, body, renderer)
        if path == CHAT or renderer is None or renderer.needs_engine(self):
            return chat
        model = renderer.chat_model(self)
        if _text(path, chat, model) != _text(CHAT, chat, model):
            raise not_renderable("This template shows how the request differs from a chat.", None)
        return chat

    def chat(self, path: str, body: dict[str, Any], model: ChatModel) -> Chat:
        chat = super().chat(path, body, model)
        if path != RESPONSES:
            _order_call_keys(chat.messages)
        if path == MESSAGES and body.get("tools") == []:  # only the chat route takes an empty list for none
            return replace(chat, variables={**chat.variables, "tools": []})
        return chat

    def kept_tokens(self, body: dict[str, Any]) -> int | None:
        limit = body.get("truncate_prompt_tokens")
        return limit if isinstance(limit, int) and limit > 0 else None

    def _keeps_late_system(self, model: ChatModel | None) -> bool:
        if model is None:
            return True
        templates = (self.template(model, has_tools=has_tools) for has_tools in (False, True))
        return all(template.accepts_late_system for template in templates if template)


def _order_call_keys(messages: list[Message]) -> None:
    """The chat schema has an order of its own for a call's keys, which shows where a template prints a whole call."""
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [
                {"id": call.get("id"), "function": {key: call["function"][key] for key in ("arguments", "name")}}
                | {"type": "function"}
                for call in message["tool_calls"]
            ]


@functools.lru_cache(maxsize=64)
def _least_effort(model: ChatModel | None) -> str:
    """To switch thinking off, vLLM asks for the effort "none" if the model tells that from all others."""
    if model and uses_harmony(model.folder):
        return "low"
    if model is None or CHAT_RULES.needs_engine(model):
        return "none"
    unthinking = _greeting(model, "none")
    if unthinking is None or any(_greeting(model, effort) == unthinking for effort in _THINKING_EFFORTS):
        return "low"
    return "none"


def _greeting(model: ChatModel, effort: str) -> str | None:
    return _text(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort}, model)


def _text(path: str, chat_body: dict[str, Any], model: ChatModel) -> str | None:
    try:
        return CHAT_RULES.chat(path, chat_body, model).text()
    except RequestError:
        return None


CHAT_RULES = VllmRules()
