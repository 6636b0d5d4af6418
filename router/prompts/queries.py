"""What to send to an engine's `/tokenize` for a request, and the keys under which the answer is remembered."""

from typing import Any

import msgspec
from msgspec import Struct
from xxhash import xxh3_128_digest

from worker.protocol.errors import RequestError
from worker.protocol.hashing import pack_tokens
from worker.rendering.chat import COMPLETIONS, MATCHED_PATHS
from worker.rendering.media import mark_media
from worker.rendering.renderer import Prompt

from ..fleet.pool import TokenizationProfile

MAX_BATCH_PROMPTS = 16
# Every other field is passed on, since any of them may change the prompt on some engine.
_NOT_IN_THE_PROMPT = frozenset(
    """stream stream_options n best_of max_tokens max_completion_tokens min_tokens temperature top_p top_k min_p seed
    stop stop_token_ids ignore_eos frequency_penalty presence_penalty repetition_penalty logit_bias logprobs
    top_logprobs prompt_logprobs user metadata store session_id prompt_cache_key cache_salt priority request_id
    pin_prefix kv_transfer_params""".split()
)


class Query(Struct):
    """The `/tokenize` body for one prompt, and its cache keys."""

    body: msgspec.Raw
    keys: list[bytes]  # of the prompt up to each of its messages; the last is that of the whole


def queries(path: str, fields: dict[str, Any], tokenization: TokenizationProfile, scope: str) -> list[Query]:
    """Empty for a request that `/tokenize` cannot answer for. Keys hold only within one `scope`."""
    if path not in MATCHED_PATHS:
        return []
    try:
        served = _completions(fields) if path == COMPLETIONS else _chats(path, fields, tokenization)
        bodies = map(tokenization.engine.tokenize_body, served)
        seed = msgspec.json.encode([scope, fields.get("cache_salt"), tokenization.engine.name, str(tokenization.asked)])
        return [Query(msgspec.Raw(msgspec.json.encode(body)), _keys(body, seed)) for body in bodies]
    except (RequestError, UnicodeEncodeError):
        return []


def given_tokens(fields: dict[str, Any]) -> list[Prompt] | None:
    """The prompts of a completion that gives token ids, which need no tokenizer."""
    prompt = fields.get("prompt")
    if not (isinstance(prompt, list) and prompt) or _is_truncated(fields):
        return None
    batch = prompt if isinstance(prompt[0], list) else [prompt]
    if not all(ids and type(ids) is list for ids in batch):
        return None
    try:
        return [Prompt(pack_tokens(ids)) for ids in batch]
    except (TypeError, ValueError, OverflowError):
        return None


def _completions(fields: dict[str, Any]) -> list[dict[str, Any]]:
    prompt = fields.get("prompt")
    texts = prompt if isinstance(prompt, list) else [prompt]
    if len(texts) > MAX_BATCH_PROMPTS or not all(isinstance(text, str) for text in texts) or _is_truncated(fields):
        return []
    common = {name: fields[name] for name in ("model", "add_special_tokens") if fields.get(name) is not None}
    return [common | {"prompt": text} for text in texts]


def _chats(path: str, fields: dict[str, Any], tokenization: TokenizationProfile) -> list[dict[str, Any]]:
    chat = tokenization.engine.chat.chat_body(path, fields, tokenization.renderer)
    if mark_media(chat):  # the engine would download the media, only to count its tokens
        return []
    if not chat["messages"] or _is_truncated(fields):
        return []
    chat = chat | {"model": fields.get("model")}
    return [{name: value for name, value in chat.items() if value is not None and name not in _NOT_IN_THE_PROMPT}]


def _is_truncated(fields: dict[str, Any]) -> bool:
    return fields.get("truncate_prompt_tokens") is not None


def _keys(body: dict[str, Any], seed: bytes) -> list[bytes]:
    rest = {name: value for name, value in body.items() if name != "messages"}
    keys = [xxh3_128_digest(seed + msgspec.json.encode(rest))]
    for message in body.get("messages", ()):
        keys.append(xxh3_128_digest(keys[-1] + msgspec.json.encode(message)))
    return keys
