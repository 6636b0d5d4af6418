"""The prompts of the engines' own routes, restated as completions so that they are matched alike. Pure."""

from typing import Any

from worker.rendering.chat import GENERATE, GENERATE_TOKENS

POOLING_PATHS = frozenset("/pooling /classify /v1/classify /score /v1/score /rerank /v1/rerank /v2/rerank".split())
NATIVE_PATHS = POOLING_PATHS | {GENERATE, GENERATE_TOKENS}
# Of the scoring and pooling routes. A query comes before what it is scored against, as in the engine's prompt.
POOLING_INPUTS = tuple("query queries text_1 data_1 documents items text_2 data_2 messages input text".split())
_MEDIA = ("image_data", "video_data", "audio_data", "input_embeds", "features", "content_parts")
_KEPT = ("model", "stream", "cache_salt", "lora_path")


def as_completion(path: str, fields: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The fields of a completion with the same prompt, and whether the engine makes the same tokens of both.

    If not, the prompt is an object, which is matched on its text and cannot be taken for a batch.
    """
    completion = {name: fields[name] for name in _KEPT if name in fields}
    if path in POOLING_PATHS:
        completion["prompt"] = {"parts": [fields[name] for name in POOLING_INPUTS if fields.get(name)]}
        return completion, False
    sampling = fields.get("sampling_params")
    sampling = sampling if isinstance(sampling, dict) else {}
    if path == GENERATE:
        completion["prompt"] = fields.get("input_ids") or fields.get("text")
        completion["max_tokens"] = sampling.get("max_new_tokens")
        if fields.get("return_logprob") and fields.get("logprob_start_len") == 0:
            completion |= {"echo": True, "logprobs": 1}
    else:
        completion["prompt"] = fields.get("token_ids")
        completion["max_tokens"] = sampling.get("max_tokens")
        completion["prompt_logprobs"] = sampling.get("prompt_logprobs")
    completion["n"] = sampling.get("n")
    if media := [fields[name] for name in _MEDIA if fields.get(name)]:
        completion["prompt"] = {"parts": [completion["prompt"], *media]}
    return completion, not media
