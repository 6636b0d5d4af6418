"""How an engine turns a request body into what its chat template sees."""

from .model_folder import ModelFolder
from .tokenizer_choice import auto_class
from .tokenizer_recipe import Recipe, recipe_of_class


class ChatRules:
    """The rules of warmroute's own worker. An engine's rules override what it does differently."""

    name = "warmroute"

    def tokenizer_recipe(self, model: ModelFolder, file: Recipe) -> Recipe:
        """The engine's tokenizer for a model whose tokenizer.json says `file`."""
        return recipe_of_class(auto_class(model), model, file)


OWN_RULES = ChatRules()
