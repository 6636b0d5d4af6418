"""The models whose chats SGLang renders with code of its own, and not with their Jinja template."""

import re
from typing import TYPE_CHECKING

from ...rendering.chat import ChatModel
from ...rendering.model_folder import ModelFolder

if TYPE_CHECKING:
    from ...rendering.template import ChatTemplate

_ENCODED_ARCHITECTURES = ("DeepseekV4", "ErgoForCausalLM", "Ernie5_5", "Inkling", "KimiK3")
_ENCODED_TYPES = ("ernie5_5_moe", "qwen4", "qwen4_moe")
_MISTRAL_TYPES = ("ministral", "ministral3", "mistral", "mistral3", "mixtral", "pixtral", "voxtral", "voxtral_realtime")
# Unless it is given a template, SGLang picks a built-in conversation format by the model's type or name.
_BUILT_IN_TYPES = """
    deepseek-ocr deepseek_vl_v2 internvl_chat minicpmo minicpmv moss_vl multi_modality paddleocr_vl phi4mm
    unlimited-ocr unlimited_ocr
""".split()
_BUILT_IN_NAMES = re.compile(
    r"internvl|janus|vicuna|paddleocr|phi-4-multimodal|llava-(v1\.5|v1\.6-(yi-)?34b|next-video|onevision-qwen2)"
)


def uses_harmony_for_responses(folder: ModelFolder) -> bool:
    return folder.model_type == "gpt_oss"


def has_encoder(folder: ModelFolder) -> bool:
    """Whether SGLang has Python code that turns this architecture's messages into tokens."""
    return folder.model_type in _ENCODED_TYPES or any(name in folder.architecture for name in _ENCODED_ARCHITECTURES)


def own_renderer(model: ChatModel) -> str | None:
    """What SGLang uses in place of the template, as a sentence for an operator."""
    folder = model.folder
    if has_encoder(folder) or ("DeepseekV3" in folder.architecture and not model.templates):
        return f"SGLang renders {folder.architecture or folder.model_type} with code of its own"
    if folder.model_type in _MISTRAL_TYPES and folder.has_file("tekken.json"):
        return "SGLang renders this model with Mistral's own tokenizer"
    if folder.model_type == "gigachat4" or any(map(_has_hunyuan_efforts, model.templates.values())):
        return "SGLang rewrites this model's messages or reasoning efforts with code of its own"
    is_built_in = folder.model_type in _BUILT_IN_TYPES or _BUILT_IN_NAMES.search(folder.hub_name)
    if is_built_in and not model.is_template_chosen:
        return "SGLang renders this model with a built-in conversation format"
    return None


def _has_hunyuan_efforts(template: "ChatTemplate") -> bool:
    return all(map(template.mentions, ("reasoning_effort", "reasoning_mode_token", "no_think")))
