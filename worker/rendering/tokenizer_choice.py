"""Which tokenizer class the AutoTokenizer of transformers picks for a model."""

import json

from .model_folder import ModelFolder
from .tokenizer_recipe import Recipe

GENERIC_CLASS = "TokenizersBackend"  # takes tokenizer.json as it is

# Model types whose files name a class that does not fit their vocabulary, and the class that they get instead.
_OVERRULED = {
    GENERIC_CLASS: """
        arctic aria chameleon chatlm deepseek_ocr deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4
        deepseek_vl deepseek_vl_hybrid deepseek_vl_v2 ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe
        glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2 gpt_bigcode granite granitemoe granitemoehybrid
        granitemoeshared h2ovl_chat hyperclovax hyperclovax_vlm internlm2 internlm3 iquestcoder jamba janus kimi_k25
        kimi_linear llava llava_next mimo_v2_flash minicpm3 minicpm_ocr minicpmv minicpmv4_6 minicpmv4_7 minimax_m2
        ministral ministral3 mistral mistral_large4
        mistral3 mixtral molmo molmo2 nemotron nvfp4 olmo2 olmo3 olmo_hybrid opencua openvla paddleocr_vl persimmon
        phi3 phi3_v phimoe pixtral smolvlm stablelm step3_vl step3p5 vipllava voxtral voxtral_realtime
    """,
    "GPT2Tokenizer": "hyperclovax_vision_v2",
    "Qwen2Tokenizer": "qwen2",
    "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp",
}
# The class of a model type whose files name none.
_USUAL = {
    "CodeLlamaTokenizer": "code_llama",
    "CohereTokenizer": "aya_vision cohere cohere2",
    "GemmaTokenizer": """
        diffusion_gemma gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma shieldgemma2 t5gemma zaya
    """,
    "GPT2Tokenizer": "codegen dbrx emu3 gpt2 gpt_neo gptj jais2 opt phi starcoder2",
    "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm",
    "LlamaTokenizer": "idefics idefics2",
    "Qwen2Tokenizer": """
        hunyuan_vl internvl ovis2 qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next
        qwen3_omni_moe qwen3_vl qwen3_vl_moe
    """,
    "Qwen3_5Tokenizer": "qwen3_5_text",
}
_OVERRULED_BY_TYPE = {model_type: name for name, types in _OVERRULED.items() for model_type in types.split()}
_USUAL_BY_TYPE = {model_type: name for name, types in _USUAL.items() for model_type in types.split()}
_GENERIC_HUB_NAMES = ("deepseek-ai/deepseek-r1-distill-llama-", "deepseek-ai/deepseek-coder-", "stepfun-ai/step-3.7-")


def auto_class(model: ModelFolder, file: Recipe) -> str:
    """The class's name, without the `Fast` that older files add."""
    if not model.has_tokenizer_code:
        if model.hub_name.startswith(_GENERIC_HUB_NAMES):
            return GENERIC_CLASS
        if model.model_type in _OVERRULED_BY_TYPE:
            return _OVERRULED_BY_TYPE[model.model_type]
    named = model.declared_class or str(model.config.get("tokenizer_class") or "")
    if named in ("PreTrainedTokenizer", "PreTrainedTokenizerFast"):
        return GENERIC_CLASS
    name = named.removesuffix("Fast") or _USUAL_BY_TYPE.get(model.model_type, GENERIC_CLASS)
    # Since 5.22. Before, such a model lost every space of its prompts.
    if name == "LlamaTokenizer" and not model.has_tokenizer_code and _is_byte_level(file):
        return GENERIC_CLASS
    return name


def foreign_tokenizer(model: ModelFolder) -> str | None:
    """Why the tokenizer that transformers loads for this model cannot be built here, if it cannot."""
    if model.has_tokenizer_code:
        return "the model's tokenizer is a Python class of its own"
    for setting in ("split_special_tokens", "fix_mistral_regex"):
        if model.tokenizer_config.get(setting):
            return f"the model's tokenizer_config.json sets {setting}"
    return None


def _is_byte_level(file: Recipe) -> bool:
    return '"ByteLevel"' in json.dumps([file.pre_tokenizer, file.post_processor, file.decoder])
