"""How SGLang renders a request."""

from ...rendering.model_folder import ModelFolder
from ...rendering.rules import ChatRules
from ...rendering.tokenizer_recipe import Recipe
from .tokenizer import tokenizer_recipe


class SglangRules(ChatRules):
    """The rules of SGLang 1.0.1."""

    name = "sglang"

    def tokenizer_recipe(self, model: ModelFolder, file: Recipe) -> Recipe:
        return tokenizer_recipe(model, file)


CHAT_RULES = SglangRules()
