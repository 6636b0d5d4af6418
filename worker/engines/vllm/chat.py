"""How vLLM renders a request."""

from ...rendering.model_folder import ModelFolder
from ...rendering.rules import ChatRules
from ...rendering.tokenizer_choice import GENERIC_CLASS
from ...rendering.tokenizer_recipe import Recipe, recipe_of_class

_GENERIC_TOKENIZER_TYPES = ("internlm2", "step3_vl", "step3p7", "step5", "step5_vl", "unlimited-ocr", "unlimited_ocr")


class VllmRules(ChatRules):
    """The rules of vLLM 0.36."""

    name = "vllm"

    def tokenizer_recipe(self, model: ModelFolder, file: Recipe) -> Recipe:
        if model.model_type in _GENERIC_TOKENIZER_TYPES:
            return recipe_of_class(GENERIC_CLASS, model, file)
        return super().tokenizer_recipe(model, file)


CHAT_RULES = VllmRules()
