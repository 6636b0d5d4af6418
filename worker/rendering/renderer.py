"""From a request body to prompt tokens. Router and worker share it, so that their block hashes agree."""

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from ..protocol.errors import RequestError, SetupError
from ..protocol.fields import expect, optional, required
from ..protocol.hashing import TOKEN_BYTES, pack_tokens, unpack_tokens
from .anthropic_to_chat import sglang_chat_of_messages, vllm_chat_of_messages
from .chunk_cache import ChunkCache, Salt
from .fingerprint import fingerprint_of
from .media import mark_media, split_at_media, without_marks
from .messages import Message, as_stock_vllm, template_messages, template_variables
from .model_files import fetch_model, read_config
from .model_folder import ModelFolder
from .model_tokenizers import ModelTokenizers
from .responses_to_chat import sglang_chat_of_response, vllm_chat_of_response
from .rules import OWN_RULES, ChatRules
from .sglang_messages import sglang_messages, sglang_variables
from .template import ChatTemplate, read_chosen_template, read_template_sources
from .unrenderable import OwnLimitError, not_renderable

MAX_ROUTED_CHARS = 6 << 20  # tokenizing more would hold up a router's streams
_TURNS = ("user", "assistant", "tool")  # a later message of any other role may be merged into the first
_NOT_LOCAL_FIELDS = ("continue_final_message", "input_ids", "truncate_prompt_tokens")
_TOKEN_ID_LIMIT = 1 << (8 * TOKEN_BYTES)


class Prompt(msgspec.Struct, frozen=True):
    tokens: bytes
    """As `pack_tokens` gives them. With media, only those before the first; otherwise never empty."""
    rest: bytes = b""
    """Stand-in tokens for the first image, audio or video and all that follows. No engine has these."""

    @property
    def token_count(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class _Chat(msgspec.Struct, frozen=True):
    messages: list[Message]
    render: Callable[[list[Message]], str]
    template: ChatTemplate
    variables: Mapping[str, Any]
    answer: str = ""
    """The start of an answer, which is tokenized apart and follows the prompt."""


class LocalChat(msgspec.Struct, frozen=True):
    text: str
    salt: Salt
    variables: Mapping[str, Any]

    def digest(self, chars: int) -> int:
        """Of the text's start, and of all beside the messages that can affect the text."""
        seed = xxh3_64_intdigest(msgspec.json.encode([self.salt.client, self.variables]))
        return xxh3_128_intdigest(self.text[:chars].encode(), seed)


class Renderer:
    """Thread-safe. Never changes a body, and raises only `RequestError` for what one may hold."""

    def __init__(
        self,
        tokenizers: ModelTokenizers,
        sources: Mapping[str, str],
        fingerprint: str,
        routing: bool,
    ) -> None:
        tokenizer, special_tokens = tokenizers.own.tokenizer, tokenizers.own.recipe.special_tokens
        self.tokenizer = tokenizer
        self.fingerprint = fingerprint
        self.eos_token_id = tokenizer.token_id(special_tokens["eos_token"]) if "eos_token" in special_tokens else None
        self._tokenizers = tokenizers
        self._templates = {name: ChatTemplate(source) for name, source in sources.items()}
        self.chunks = ChunkCache(tokenizer, "\n".join([*sources.values(), *special_tokens.values()]), routing=routing)
        self._max_chars = MAX_ROUTED_CHARS if routing else sys.maxsize

    @classmethod
    def load(cls, folder: Path, chat_template: str | None = None, *, routing: bool = False) -> "Renderer":
        """`chat_template`, a file's path or a template's source, replaces all of the model's own."""
        model = ModelFolder.read(folder)
        definition = read_config(folder / "tokenizer.json")
        tokenizers = ModelTokenizers.load(folder, model, definition)
        if chat_template:
            stored, origin = {"default": read_chosen_template(chat_template)}, "given by --chat-template"
        else:
            stored, origin = read_template_sources(folder, model.tokenizer_config), f"in {folder}"
        sources = {name: source for name, source in stored.items() if name in ("default", "tool_use")}
        try:
            return cls(tokenizers, sources, fingerprint_of(model, definition, sources), routing)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"the chat template {origin} needs repair at line {error.lineno}: {error}") from error

    def prompts(self, path: str, body: dict[str, Any], rules: ChatRules = OWN_RULES) -> list[Prompt]:
        """The prompts that an engine makes of a body sent to `path`. On routes that our worker lacks, vLLM's.

        An error with the code `not_renderable` means that the engine may serve the body all the same.
        """
        engine = rules.name
        expect(body, dict, "body")
        if engine == "warmroute" and path in ("/v1/chat/completions", "/v1/completions"):
            return self.completion(body) if path == "/v1/completions" else [self.chat(body)]
        try:
            prompts = self._stock_prompts(path, body, rules)
        except OwnLimitError as error:
            raise not_renderable(error.message, error.param) from error
        limit = body.get("truncate_prompt_tokens") if engine == "vllm" else None
        if isinstance(limit, int) and any(0 < limit < prompt.token_count for prompt in prompts):
            raise not_renderable("The engine will cut this prompt short.", "truncate_prompt_tokens")
        return prompts

    def render(self, body: dict[str, Any]) -> list[Prompt]:
        return [self.chat(body)] if "messages" in expect(body, dict, "body") else self.completion(body)

    def chat(self, body: dict[str, Any]) -> Prompt:
        text = self.chat_text(body)
        return self._from_text(
            text, optional(body, "add_special_tokens", bool) is True, "messages", self._salt(body, OWN_RULES)
        )

    def chat_text(self, body: dict[str, Any]) -> str:
        chat = self._vllm_chat(expect(body, dict, "body"), OWN_RULES)
        return chat.render(chat.messages)

    def local_chat(self, body: dict[str, Any], rules: ChatRules, kept: list[Any] | None = None) -> LocalChat | None:
        """A chat's text, if it is only that text's tokens, and its messages are rendered as `locality` says.

        `kept` are some of its messages, to be rendered in their place.
        """
        sent = required(body, "messages", list)
        engine, salt = rules.name, self._salt(body, rules)
        if salt.tokenizer and not self.chunks.can_cut(salt.tokenizer):
            return None
        if not any(template.is_local for template in self._templates.values()) or any(map(body.get, _NOT_LOCAL_FIELDS)):
            return None
        if any(type(each) is not dict or each.get("role") not in _TURNS for each in sent[1:]) or mark_media(body):
            return None
        body = body | {"messages": kept} if kept else body
        chat = self._sglang_chat(body, rules) if engine == "sglang" else self._vllm_chat(body, rules)
        if engine == "vllm":
            as_stock_vllm(chat.messages, reorders_calls=True)
        if not chat.template.is_local or (engine != "sglang" and optional(body, "add_special_tokens", bool)):
            return None
        self._check_text(text := chat.render(chat.messages), "messages")
        return LocalChat(text, salt, chat.variables)

    def completion(self, body: dict[str, Any], rules: ChatRules = OWN_RULES) -> list[Prompt]:
        """One prompt for text or token ids, and one for each member of a batch of either."""
        prompt, salt = expect(body, dict, "body").get("prompt"), self._salt(body, rules)
        add_special_tokens = optional(body, "add_special_tokens", bool) is not False
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            return [
                self._from_item(item, add_special_tokens, f"prompt[{index}]", salt) for index, item in enumerate(prompt)
            ]
        return [self._from_item(prompt, add_special_tokens, "prompt", salt)]

    def _stock_prompts(self, path: str, body: dict[str, Any], rules: ChatRules) -> list[Prompt]:
        engine = rules.name
        if path != "/v1/completions":
            return [self._stock_chat(path, self._as_chat(path, body, engine), rules, self._salt(body, rules))]
        if body.get("prompt_embeds") is not None:
            raise not_renderable("Embeddings have no tokens.", "prompt_embeds")
        # SGLang has no `add_special_tokens` on this route.
        return self.completion(body | {"add_special_tokens": None} if engine == "sglang" else body, rules)

    def _as_chat(self, path: str, body: dict[str, Any], engine: str) -> dict[str, Any]:
        match path, engine:
            case "/v1/chat/completions", _:
                return body
            case "/v1/responses", "sglang":
                return sglang_chat_of_response(body, self._template(has_tools=False))
            case "/v1/responses", _:
                return vllm_chat_of_response(body)
            case "/v1/messages", "sglang":
                return sglang_chat_of_messages(body, self._template(has_tools=False))
            case "/v1/messages", _:
                return vllm_chat_of_messages(body, self._template(has_tools=False), self._least_effort)
        raise not_renderable("This route has no prompt that can be rendered.", None)

    @functools.cached_property
    def _least_effort(self) -> str:
        """To switch thinking off, vLLM asks for the effort "none", if the template tells that from all others."""

        def text(effort: str) -> str | None:
            try:
                return self.chat_text({"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort})
            except RequestError:
                return None

        return "low" if text("none") in (None, *map(text, ("low", "medium", "high", "xhigh", "max"))) else "none"

    def _stock_chat(self, path: str, body: dict[str, Any], rules: ChatRules, salt: Salt) -> Prompt:
        engine = rules.name
        if engine == "sglang" and body.get("input_ids") is not None:
            return self._from_item(body["input_ids"], False, "input_ids", salt)
        marked = mark_media(body)
        if engine == "sglang":
            chat = self._sglang_chat(marked or body, rules)
        else:
            chat = self._vllm_chat(marked or body, rules)
            as_stock_vllm(chat.messages, reorders_calls=path != "/v1/responses")
        add_special_tokens = engine != "sglang" and optional(body, "add_special_tokens", bool) is True
        text = chat.render(chat.messages)
        if not marked and not chat.answer:
            return self._from_text(text, add_special_tokens, "messages", salt)
        self._check_text(text + chat.answer, "messages")
        encode = functools.partial(self.chunks.encode, salt=salt)
        answer = encode(chat.answer)
        if not marked:
            return Prompt(encode(text) + answer)
        certain, rest = split_at_media(text, chat.render(without_marks(chat.messages)), encode)
        return Prompt(self._encode(certain, add_special_tokens, salt), rest + answer)

    def _vllm_chat(self, body: dict[str, Any], rules: ChatRules) -> _Chat:
        variables = self._tokenizers.of(rules).recipe.special_tokens | template_variables(body)
        template = self._template(has_tools=variables["tools"] is not None)
        messages = template_messages(body, as_parts=template.takes_parts, knows_developer=template.knows_developer)
        render = template.render_unfinished if variables["continue_final_message"] else template.render
        return _Chat(messages, functools.partial(render, variables=variables), template, variables)

    def _sglang_chat(self, body: dict[str, Any], rules: ChatRules) -> _Chat:
        variables = self._tokenizers.of(rules).recipe.special_tokens | sglang_variables(body)
        template = self._template(has_tools=variables["tools"] is not None)
        messages, answer = sglang_messages(body, as_parts=template.takes_parts_on_sglang)
        return _Chat(messages, functools.partial(template.render, variables=variables), template, variables, answer)

    def _template(self, *, has_tools: bool) -> ChatTemplate:
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise OwnLimitError(
                "This model has no chat template: send a `prompt` to /v1/completions instead.", param="messages"
            )
        return self._templates[name]

    def _from_item(self, item: object, add_special_tokens: bool, param: str, salt: Salt) -> Prompt:
        if isinstance(item, str):
            return self._from_text(item, add_special_tokens, param, salt)
        if not isinstance(item, list) or not item:
            raise RequestError(f"`{param}` must be a string or a list of at least one token id.", param=param)
        if set(map(type, item)) != {int} or min(item) < 0 or max(item) >= _TOKEN_ID_LIMIT:
            raise RequestError(f"Token ids in `{param}` must be integers from 0 to {_TOKEN_ID_LIMIT - 1}.", param=param)
        return Prompt(pack_tokens(item))

    def _from_text(self, text: str, add_special_tokens: bool, param: str, salt: Salt) -> Prompt:
        self._check_text(text, param)
        tokens = self._encode(text, add_special_tokens, salt)
        if not tokens:
            raise RequestError(f"`{param}` gives no tokens, and a prompt needs at least one.", param=param)
        return Prompt(tokens)

    def _encode(self, text: str, add_special_tokens: bool, salt: Salt) -> bytes:
        tokenizer = salt.tokenizer or self.tokenizer
        if add_special_tokens and tokenizer.adds_tokens:
            return pack_tokens(tokenizer.encode(text, add_special_tokens=True))
        return self.chunks.encode(text, salt)

    def _salt(self, body: dict[str, Any], rules: ChatRules) -> Salt:
        client = body.get("cache_salt")
        engines = self._tokenizers.of(rules)
        tokenizer = None if engines is self._tokenizers.own else engines.tokenizer
        return Salt(ascii(client) if client and isinstance(client, str) else "", tokenizer)

    def _check_text(self, text: str, param: str) -> None:
        if len(text) > self._max_chars:
            raise RequestError(f"`{param}` is over {self._max_chars} characters.", code="too_long", param=param)
        try:
            if not text.isascii():
                text.encode()
        except UnicodeEncodeError as error:
            message = f"`{param}` holds half of a surrogate pair, which is not text."
            raise RequestError(message, param=param) from error


def prompt_tokens(model: str, body: dict[str, Any]) -> list[int]:
    """The tokens that a worker serving `model`, a hub name or a folder, makes of a chat or completion body."""
    prompts = _renderer_of(model).render(body)
    if len(prompts) > 1:
        raise RequestError("Give one prompt at a time.", param="prompt")
    return unpack_tokens(prompts[0].tokens).tolist()


@functools.lru_cache(maxsize=4)
def _renderer_of(model: str) -> Renderer:
    return Renderer.load(fetch_model(model, weights=False))
