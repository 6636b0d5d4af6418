"""How an engine turns a request body into what its chat template sees, and which tokenizer it then uses."""

from typing import TYPE_CHECKING, Any

from ..net.fields import expect, optional
from .chat import CHAT, Chat, ChatModel, without_nulls
from .messages import template_messages, template_variables
from .model_folder import ModelFolder
from .tokenizer_choice import auto_class
from .tokenizer_recipe import Recipe, recipe_of_class
from .unrenderable import OwnLimitError, not_renderable

if TYPE_CHECKING:
    from .renderer import Renderer
    from .template import ChatTemplate


class ChatRules:
    """The rules of warmroute's own worker. A stock engine's rules override what it does differently. Stateless."""

    # A stock engine takes media, and may serve what cannot be rendered here. Our worker refuses both.
    is_stock = False

    def tokenizer_recipe(self, folder: ModelFolder, file: Recipe) -> Recipe:
        """The engine's tokenizer for a model whose tokenizer.json says `file`."""
        return recipe_of_class(auto_class(folder, file), folder, file)

    def needs_engine(self, model: ChatModel) -> str | None:
        """Why the engine does not render this model's chats with a Jinja template that is here, if it does not."""
        return None if self.template(model, has_tools=False) else "the model has no chat template"

    def template(self, model: ChatModel, *, has_tools: bool) -> "ChatTemplate | None":
        return model.templates.get("tool_use" if has_tools and "tool_use" in model.templates else "default")

    def convert(self, path: str, body: dict[str, Any], model: ChatModel | None) -> dict[str, Any]:
        """The chat body that the engine makes of a body for another route, before it renders it."""
        raise not_renderable("This route has no prompt that can be rendered.", None)

    def chat_body(self, path: str, body: dict[str, Any], renderer: "Renderer | None") -> dict[str, Any]:
        """A chat body for the engine's /tokenize that has the prompt of `body` on `path`.

        Without a `renderer`, the template is taken to be like most: it shows late system messages and reasoning.
        """
        expect(body, dict, "body")
        if path == CHAT:
            return body
        chat = self.convert(path, body, renderer.chat_model(self) if renderer else None)
        messages = [without_nulls(message) for message in chat["messages"]]
        return without_nulls({"model": body.get("model")} | chat | {"messages": messages})

    def chat(self, path: str, body: dict[str, Any], model: ChatModel) -> Chat:
        """`body` is a chat's: the one sent to `path`, or its conversion."""
        variables = {**model.special_tokens, **template_variables(body)}
        template = self.required_template(model, has_tools=variables["tools"] is not None)
        return Chat(
            template=template,
            messages=template_messages(body, as_parts=template.takes_parts, knows_developer=template.knows_developer),
            variables=variables,
            is_unfinished=bool(variables["continue_final_message"]),
            adds_special_tokens=optional(body, "add_special_tokens", bool) is True,
        )

    def required_template(self, model: ChatModel, *, has_tools: bool) -> "ChatTemplate":
        template = self.template(model, has_tools=has_tools)
        if template is None:
            raise OwnLimitError(
                "This model has no chat template: send a `prompt` to /v1/completions instead.", param="messages"
            )
        return template

    def given_tokens(self, chat_body: dict[str, Any]) -> tuple[str, object] | None:
        """The name and value of a member that stands for a chat's whole prompt, if the body has one."""
        return None

    def completion_adds_special_tokens(self, body: dict[str, Any]) -> bool:
        return optional(body, "add_special_tokens", bool) is not False

    def kept_tokens(self, body: dict[str, Any]) -> int | None:
        """The length to which the engine cuts this body's prompts, if it does."""
        return None


OWN_RULES = ChatRules()
