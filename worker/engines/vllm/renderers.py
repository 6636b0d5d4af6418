"""The models whose chats vLLM renders with code of its own, and not with their Jinja template."""

from ...rendering.model_folder import ModelFolder

_ARCHITECTURES = (
    "Alpamayo2Super",
    "DeepseekV32ForCausalLM",
    "DeepseekV41ForCausalLM",
    "DeepseekV4ForCausalLM",
    "DeepseekV4ForConditionalGeneration",
    "ErgoForCausalLM",
    "HYV4VLForConditionalGeneration",
    "Inkling2ForConditionalGeneration",
    "Inkling2LoopForConditionalGeneration",
    "InklingForCausalLM",
    "InklingForConditionalGeneration",
    "KimiK31ForConditionalGeneration",
    "KimiK3ForConditionalGeneration",
    "MoonshotKimiaForCausalLM",
    "Qwen4MoeForConditionalGeneration",
)


def uses_harmony(folder: ModelFolder) -> bool:
    return folder.model_type == "gpt_oss"


def own_renderer(folder: ModelFolder) -> str | None:
    """What vLLM uses in place of the template, as a sentence for an operator."""
    if uses_harmony(folder):
        return "vLLM renders gpt-oss with the Harmony library"
    if folder.architecture in _ARCHITECTURES:
        return f"vLLM renders {folder.architecture} with code of its own"
    if folder.has_file("consolidated*.safetensors") and folder.has_file("tekken.json", "tokenizer.model.v*"):
        return "vLLM renders this model with Mistral's own tokenizer"
    return None
