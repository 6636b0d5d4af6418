"""What SGLang changes in the tokenizer that transformers gives it."""

from msgspec.structs import replace

from ...rendering.model_folder import ModelFolder
from ...rendering.tokenizer_choice import GENERIC_CLASS, auto_class
from ...rendering.tokenizer_recipe import Recipe, recipe_of_class

_CLASSES_WITH_BOS_SETTING = (
    "CodeLlamaTokenizer",
    "CodeLlamaTokenizerFast",
    "CohereTokenizerFast",
    "GemmaTokenizer",
    "GemmaTokenizerFast",
    "LlamaTokenizer",
    "LlamaTokenizerFast",
)


def tokenizer_recipe(model: ModelFolder, file: Recipe) -> Recipe:
    name = auto_class(model, file)
    if name == GENERIC_CLASS:  # SGLang tries the declared class even where transformers has overruled it
        name = model.declared_class.removesuffix("Fast")
    recipe = _with_the_files_splitting(recipe_of_class(name, model, file), file)
    if model.declared_class not in _CLASSES_WITH_BOS_SETTING:
        return recipe
    wants_bos = model.tokenizer_config.get("add_bos_token") is not False
    return recipe if wants_bos == bool(recipe.adds_bos) else replace(recipe, adds_bos=wants_bos)


def _with_the_files_splitting(recipe: Recipe, file: Recipe) -> Recipe:
    """The file's parts come back if its pre-tokenizer is of another type. Other differences go unnoticed."""
    if not (recipe.pre_tokenizer and file.pre_tokenizer) or recipe.pre_tokenizer["type"] == file.pre_tokenizer["type"]:
        return recipe
    return replace(recipe, normalizer=file.normalizer, pre_tokenizer=file.pre_tokenizer, decoder=file.decoder)
