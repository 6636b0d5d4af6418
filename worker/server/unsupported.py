"""The fields of OpenAI's, vLLM's and SGLang's requests that would change the reply, and that this worker refuses."""

from typing import Any

from ..protocol.errors import RequestError
from ..rendering.chat import without_nulls

# Each field, with the values beside null that change nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # The prompt, and the weights that read it.
    "input_ids": (),
    "prompt_embeds": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "task": (),
    "lora_path": ("", [], [None]),
    "session_params": ({},),
    "extra_key": ("",),
    # Constraints on the output.
    "structured_outputs": ({},),
    "structural_tag": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "json_schema": (),
    "regex": (),
    "ebnf": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "functions": ([],),
    "function_call": ("auto", "none"),
    # Sampling.
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "custom_logit_processor": ("", [], [None]),
    "custom_params": ({},),
    "vllm_xargs": ({},),
    "watermark": ({}, {"enabled": False}),
    "verbosity": ("medium",),
    # Reasoning.
    "reasoning": ({},),
    "thinking": (),
    "thinking_token_budget": (-1,),
    "include_reasoning": (True,),
    # Stopping.
    "stop_regex": ("", []),
    "repetition_detection": ({}, {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0}),
    "include_stop_str_in_output": (False,),
    "no_stop_trim": (False,),
    # What the reply holds.
    "echo": (False,),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "prompt_logprobs": (),
    "logprob_token_ids": ([],),
    "return_tokens_as_token_ids": (False,),
    "return_prompt_token_ids": (False,),
    "return_input_ids_in_sglext": (False,),
    "return_output_ids_in_sglext": (False,),
    "return_prompt_text": (False,),
    "return_meta_info": (False,),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "return_sampling_mask": (False,),
    "return_flat_raw_output_top_logprobs": (False,),
    "return_flat_raw_sampling_mask": (False,),
}
_ALTERNATIVES = {
    "extra_key": "`cache_salt`",
    "functions": "`tools`",
    "guided_json": "`response_format`",
    "json_schema": "`response_format`",
    "structured_outputs": "`response_format`",
    "input_ids": "token ids as the `prompt` of /v1/completions",
    "reasoning": "`reasoning_effort`",
    "return_tokens_as_token_ids": "`return_token_ids`",
    "stop_regex": "`stop`",
    "thinking": "`reasoning_effort`",
}


def refuse_unless_neutral(
    fields: dict[str, Any], neutral_values: dict[str, tuple[object, ...]], where: str = ""
) -> None:
    for name, neutral in neutral_values.items():
        value = fields.get(name)
        if isinstance(value, dict):
            value = without_nulls(value)
        if value is not None and value not in neutral:
            raise _unsupported(where + name)


def refuse_unsupported(body: dict[str, Any]) -> None:
    refuse_unless_neutral(body, _NEUTRAL_VALUES)
    if body.get("best_of") not in (None, 1, body.get("n")):
        raise _unsupported("best_of")


def _unsupported(name: str) -> RequestError:
    remedy = f"use {_ALTERNATIVES[name]}" if name in _ALTERNATIVES else "leave it out"
    message = f"this worker does not support `{name}` with that value; {remedy}"
    return RequestError(message, param=name, code="unsupported_parameter")
