"""How SGLang renders a request."""

from typing import TYPE_CHECKING, Any

from ...net.fields import objects
from ...rendering.chat import CHAT, MESSAGES, RESPONSES, Chat, ChatModel
from ...rendering.model_folder import ModelFolder
from ...rendering.rules import ChatRules
from ...rendering.tokenizer_choice import foreign_tokenizer
from ...rendering.tokenizer_recipe import Recipe
from ...rendering.unrenderable import not_renderable
from .from_messages import chat_of_messages
from .from_responses import chat_of_response
from .renderers import has_encoder, own_renderer, uses_harmony_for_responses
from .template_input import template_messages, template_variables
from .thinking import MINIMAX_M3, has_own_switch, with_model_efforts
from .tokenizer import tokenizer_recipe
from .tool_results import in_order_of_calls

if TYPE_CHECKING:
    from ...rendering.renderer import Renderer
    from ...rendering.template import ChatTemplate


class SglangRules(ChatRules):
    """The rules of SGLang 1.0.1, which pins transformers 5.19."""

    is_stock = True

    def tokenizer_recipe(self, folder: ModelFolder, file: Recipe) -> Recipe:
        return tokenizer_recipe(folder, file)

    def needs_engine(self, model: ChatModel) -> str | None:
        return own_renderer(model) or foreign_tokenizer(model.folder) or super().needs_engine(model)

    def template(self, model: ChatModel, *, has_tools: bool) -> "ChatTemplate | None":
        """One template serves all requests, with tools or without."""
        return model.processor_template or next(iter(model.templates.values()), None)

    def convert(self, path: str, body: dict[str, Any], model: ChatModel | None) -> dict[str, Any]:
        template = self.template(model, has_tools=False) if model and not own_renderer(model) else None
        if model:
            _check_convertible(path, body, model.folder, template)
        keeps_late_system = template is None or template.shows_late_system
        if path == MESSAGES:
            reads_reasoning = template is None or template.reads_member("reasoning_content")
            return chat_of_messages(body, keeps_late_system=keeps_late_system, reads_reasoning=reads_reasoning)
        if path == RESPONSES:
            return chat_of_response(body, keeps_late_system=keeps_late_system)
        return super().convert(path, body, model)

    def chat_body(self, path: str, body: dict[str, Any], renderer: "Renderer | None") -> dict[str, Any]:
        chat = super().chat_body(path, body, renderer)
        if path != CHAT and not all(map(_keeps_key_order, chat.get("tools", ()))):
            raise not_renderable("SGLang's /tokenize would show a tool's keys in another order.", "tools")
        return chat

    def chat(self, path: str, body: dict[str, Any], model: ChatModel) -> Chat:
        template = self.required_template(model, has_tools=False)
        variables = with_model_efforts(template_variables(body), body, model.folder, template)
        messages, answer = template_messages(body, as_parts=_takes_parts(template))
        sorts_all = model.folder.model_type == MINIMAX_M3
        if sorts_all or template.reads_member("tool_call_id"):
            messages = in_order_of_calls(messages, only_with_media=not sorts_all)
        return Chat(
            template=template,
            messages=messages,
            variables={**model.special_tokens, **variables},
            answer=answer,
            is_reordered=sorts_all,
        )

    def given_tokens(self, chat_body: dict[str, Any]) -> tuple[str, object] | None:
        return None if chat_body.get("input_ids") is None else ("input_ids", chat_body["input_ids"])

    def completion_adds_special_tokens(self, body: dict[str, Any]) -> bool:
        return True


def _takes_parts(template: "ChatTemplate") -> bool:
    """SGLang goes by any mention of media, and knows a message only under three names."""
    if any(map(template.mentions, ("image", "audio", "video", "vision"))):
        return True
    return not template.content_owners.isdisjoint(("message", "msg", "m"))


def _keeps_key_order(tool: dict[str, Any]) -> bool:
    """/tokenize drops a function's null members, and they come back last."""
    function = tool["function"]
    return None not in function.values() and ("description" in function or "defer_loading" not in tool)


def _check_convertible(path: str, body: dict[str, Any], folder: ModelFolder, template: "ChatTemplate | None") -> None:
    if path == RESPONSES and uses_harmony_for_responses(folder):
        raise not_renderable("SGLang renders a Responses request for gpt-oss with the Harmony library.", None)
    if path == MESSAGES and body.get("thinking") is not None and has_own_switch(folder, template):
        raise not_renderable("How this model's thinking is switched depends on the engine's parser.", "thinking")
    if has_encoder(folder) and any(tool.get("defer_loading") for _, tool in objects(body, "tools")):
        raise not_renderable("SGLang may load this model's deferred tools without making a chat.", "tools")


CHAT_RULES = SglangRules()
