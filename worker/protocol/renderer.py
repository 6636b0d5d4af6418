"""From a request body to prompt tokens. Router and worker share it, so that their block hashes agree."""

import functools
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from .chunk_cache import ChunkCache
from .errors import RequestError, SetupError
from .fields import expect, optional
from .hashing import TOKEN_BYTES, pack_tokens, unpack_tokens
from .messages import template_messages, template_variables
from .model_files import fetch_model, read_config
from .template import ChatTemplate, read_template_sources
from .tokenizer import Tokenizer

_TOKEN_ID_LIMIT = 1 << (8 * TOKEN_BYTES)


class Prompt(msgspec.Struct, frozen=True):
    tokens: bytes
    """As `pack_tokens` gives them. Never empty."""

    @property
    def token_count(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class Renderer:
    """Thread-safe. Never changes a body, and raises only `RequestError` for what one may hold."""

    def __init__(
        self, tokenizer: Tokenizer, sources: Mapping[str, str], special_tokens: Mapping[str, str], fingerprint: str
    ) -> None:
        self.tokenizer = tokenizer
        self.fingerprint = fingerprint
        self.eos_token_id = tokenizer.token_id(special_tokens["eos_token"]) if "eos_token" in special_tokens else None
        self._special_tokens = dict(special_tokens)
        self._templates = {name: ChatTemplate(source) for name, source in sources.items()}
        self._chunks = ChunkCache(tokenizer, "\n".join([*sources.values(), *special_tokens.values()]))
        self._has_tokens_to_add = bool(tokenizer.encode("", add_special_tokens=True))

    @classmethod
    def load(cls, folder: Path) -> "Renderer":
        tokenizer = Tokenizer.load(folder / "tokenizer.json")
        config = read_config(folder / "tokenizer_config.json")
        stored = read_template_sources(folder, config)
        sources = {name: source for name, source in stored.items() if name in ("default", "tool_use")}
        special_tokens = _read_special_tokens(folder, config)
        fingerprint = _fingerprint(read_config(folder / "tokenizer.json"), sources, special_tokens)
        try:
            return cls(tokenizer, sources, special_tokens, fingerprint)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"the chat template in {folder} needs repair at line {error.lineno}: {error}") from error

    def render(self, body: dict[str, Any]) -> list[Prompt]:
        return [self.chat(body)] if "messages" in expect(body, dict, "body") else self.completion(body)

    def chat(self, body: dict[str, Any]) -> Prompt:
        text = self.chat_text(body)
        return self._from_text(text, optional(body, "add_special_tokens", bool) is True, "messages")

    def chat_text(self, body: dict[str, Any]) -> str:
        variables = self._special_tokens | template_variables(expect(body, dict, "body"))
        template = self._template(has_tools=variables["tools"] is not None)
        messages = template_messages(body, as_parts=template.takes_parts, knows_developer=template.knows_developer)
        if variables["continue_final_message"]:
            return template.render_unfinished(messages, variables)
        return template.render(messages, variables)

    def completion(self, body: dict[str, Any]) -> list[Prompt]:
        """One prompt for text or token ids, and one for each member of a batch of either."""
        prompt = expect(body, dict, "body").get("prompt")
        add_special_tokens = optional(body, "add_special_tokens", bool) is not False
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            return [self._from_item(item, add_special_tokens, f"prompt[{index}]") for index, item in enumerate(prompt)]
        return [self._from_item(prompt, add_special_tokens, "prompt")]

    def _template(self, *, has_tools: bool) -> ChatTemplate:
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RequestError(
                "This model has no chat template: send a `prompt` to /v1/completions instead.", param="messages"
            )
        return self._templates[name]

    def _from_item(self, item: object, add_special_tokens: bool, param: str) -> Prompt:
        if isinstance(item, str):
            return self._from_text(item, add_special_tokens, param)
        if not isinstance(item, list) or not item:
            raise RequestError(f"`{param}` must be a string or a list of at least one token id.", param=param)
        if set(map(type, item)) != {int} or min(item) < 0 or max(item) >= _TOKEN_ID_LIMIT:
            raise RequestError(f"Token ids in `{param}` must be integers from 0 to {_TOKEN_ID_LIMIT - 1}.", param=param)
        return Prompt(pack_tokens(item))

    def _from_text(self, text: str, add_special_tokens: bool, param: str) -> Prompt:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"`{param}` holds half of a surrogate pair, which is not text.", param=param) from error
        if add_special_tokens and self._has_tokens_to_add:
            tokens = pack_tokens(self.tokenizer.encode(text, add_special_tokens=True))
        else:
            tokens = self._chunks.encode(text)
        if not tokens:
            raise RequestError(f"`{param}` gives no tokens, and a prompt needs at least one.", param=param)
        return Prompt(tokens)


def prompt_tokens(model: str, body: dict[str, Any]) -> list[int]:
    """The tokens that a worker serving `model`, a hub name or a folder, makes of a chat or completion body."""
    prompts = _renderer_of(model).render(body)
    if len(prompts) > 1:
        raise RequestError("Give one prompt at a time.", param="prompt")
    return unpack_tokens(prompts[0].tokens).tolist()


@functools.lru_cache(maxsize=4)
def _renderer_of(model: str) -> Renderer:
    return Renderer.load(fetch_model(model, weights=False))


def _read_special_tokens(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and the like. As in transformers, special_tokens_map.json counts only beside an old config."""
    if "added_tokens_decoder" not in config:
        config = config | read_config(folder / "special_tokens_map.json")
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        config = config | extra
    tokens = {name: value for name, value in config.items() if name.endswith("_token")}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _fingerprint(tokenizer: dict[str, Any], sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> str:
    """Covers what decides a prompt's tokens, and not how the files spell it."""
    tokenizer = {key: value for key, value in tokenizer.items() if key not in ("padding", "truncation")}
    model = tokenizer["model"]
    if "merges" in model:
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        tokenizer["model"] = model | {"merges": merges}
    # Jinja drops one newline at the end of a template.
    templates = {name: source.removesuffix("\n") for name, source in sources.items()}
    meaning = msgspec.json.encode([tokenizer, templates, special_tokens], order="sorted")
    return blake2b(meaning, digest_size=8).hexdigest()
