"""A chat as its template sees it, and the model that an engine's rules make it for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from .model_folder import ModelFolder

if TYPE_CHECKING:  # Jinja is slow to import, and every command imports the engines' rules
    from .template import ChatTemplate

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
MATCHED_PATHS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)  # the routes whose prompts a router renders and matches
GENERATE = "/generate"  # SGLang's own form of a completion
GENERATE_TOKENS = "/inference/v1/generate"  # vLLM's
GENERATING_PATHS = (*MATCHED_PATHS, GENERATE, GENERATE_TOKENS)  # whose replies have output, and count cache hits

Message = dict[str, Any]


class ChatModel(Struct, frozen=True, kw_only=True, eq=False):
    """A model's files and templates, as one engine has loaded them."""

    folder: ModelFolder
    special_tokens: Mapping[str, str]
    templates: Mapping[str, "ChatTemplate"]  # the tokenizer's `default` and `tool_use`, in the files' order
    processor_template: "ChatTemplate | None"  # a multimodal model's chat_template.json
    is_template_chosen: bool  # by `--chat-template`


class Chat(Struct, frozen=True, kw_only=True):
    """All that a template is given for one request."""

    template: "ChatTemplate"
    messages: list[Message]
    variables: Mapping[str, Any]
    is_unfinished: bool = False  # the prompt ends inside the last message
    answer: str = ""  # the start of an answer, which is tokenized apart and follows the prompt
    adds_special_tokens: bool = False
    is_reordered: bool = False  # a message's place depends on others than its neighbours

    def text(self, messages: list[Message] | None = None) -> str:
        """The prompt, or what it would be with other `messages`."""
        render = self.template.render_unfinished if self.is_unfinished else self.template.render
        return render(self.messages if messages is None else messages, self.variables)


def without_nulls(members: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}
