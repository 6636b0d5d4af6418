"""From a request body to prompt tokens. Router and worker share it, so that their block hashes agree."""

import copy
import functools
import sys
from collections.abc import Mapping
from datetime import date, datetime, timedelta
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from ..net.fields import expect, required
from ..protocol.errors import RequestError
from ..protocol.hashing import TOKEN_BYTES, pack_tokens, unpack_tokens
from .chat import CHAT, COMPLETIONS, ChatModel
from .chunk_cache import ChunkCache, Salt
from .fingerprint import fingerprint_of
from .locality import HEAD_MESSAGES
from .media import mark_media, split_at_media, without_marks
from .model_files import fetch_model, read_config, require_tokenizer
from .model_folder import ModelFolder
from .model_templates import ModelTemplates
from .model_tokenizers import ModelTokenizers
from .rules import OWN_RULES, ChatRules
from .unrenderable import OwnLimitError, not_renderable

MAX_ROUTED_CHARS = 6 << 20  # tokenizing more would hold up a router's streams
LONG_CHARS_PER_TOKEN = 16  # a text with more for each token of the context is measured before it is tokenized
MEASURED_CHARS = 16 << 10  # at a time
_MIDNIGHT_MARGIN = timedelta(minutes=1)  # within it, one request's renderings may be of two days
_TURNS = ("user", "assistant", "tool")  # a later message of any other role may be merged into the first
_TOKEN_ID_LIMIT = 1 << (8 * TOKEN_BYTES)


class Prompt(msgspec.Struct, frozen=True):
    """One prompt's token ids, packed as bytes."""

    tokens: bytes
    """As `pack_tokens` gives them. With media, only those before the first; otherwise never empty."""
    rest: bytes = b""
    """Stand-in tokens for the first image, audio or video and all that follows. No engine has these."""

    @property
    def token_count(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class LocalChat(msgspec.Struct, frozen=True):
    """A chat's text. `Renderer.chunks` encodes it, or any end of it from a cut, under this `salt`."""

    text: str
    salt: Salt
    variables: Mapping[str, Any]
    asks_late: bool  # its last question is beyond its head, which changes how the messages between are rendered
    day: date | None  # if the template reads the date

    def digest(self, chars: int) -> int:
        """Of the text's start, and of all beside the messages that can affect the text."""
        seed = xxh3_64_intdigest(msgspec.json.encode([self.salt.client, self.variables, self.asks_late, self.day]))
        return xxh3_128_intdigest(self.text[:chars].encode(), seed)


class Renderer:
    """Applies a model's chat template and tokenizer to a request body, by the rules of a given engine.

    Thread-safe. It never changes a body, and raises only `RequestError` for whatever a body holds.
    """

    def __init__(
        self,
        folder: ModelFolder,
        tokenizers: ModelTokenizers,
        templates: ModelTemplates,
        fingerprint: str,
        routing: bool,
    ) -> None:
        special_tokens = tokenizers.own.recipe.special_tokens
        self.tokenizer = tokenizers.own.tokenizer
        self.fingerprint = fingerprint
        self.eos_token_id = self.tokenizer.token_id(special_tokens.get("eos_token", ""))
        mentioned = "\n".join([*(template.source for template in templates.all()), *special_tokens.values()])
        self.chunks = ChunkCache(self.tokenizer, mentioned, routing=routing)
        self._folder = folder
        self._tokenizers = tokenizers
        self._templates = templates
        self._has_local_template = any(template.is_local for template in templates.all())
        self._models: dict[ChatRules, ChatModel] = {}
        self._max_chars = MAX_ROUTED_CHARS if routing else sys.maxsize
        self._context_tokens: int | None = None

    @classmethod
    def load(cls, folder: Path, chat_template: str | None = None, *, routing: bool = False) -> "Renderer":
        """`chat_template`, a file's path or a template's source, replaces all of the model's own.

        Raises `NoTokenizerError` for a model without a tokenizer.json.
        """
        require_tokenizer(folder)
        model = ModelFolder.read(folder)
        definition = read_config(folder / "tokenizer.json")
        tokenizers = ModelTokenizers.load(folder, model, definition)
        templates = ModelTemplates.load(folder, model, chat_template)
        sources = {name: template.source for name, template in templates.named.items()}
        return cls(model, tokenizers, templates, fingerprint_of(model, definition, sources), routing)

    def within(self, context_tokens: int) -> "Renderer":
        """A renderer that refuses a text far beyond the model's context, without tokenizing all of it."""
        limited = copy.copy(self)
        limited._context_tokens = context_tokens
        return limited

    def chat_model(self, rules: ChatRules) -> ChatModel:
        """The first call for an engine may build its tokenizer, which takes about as long as `load`."""
        if rules not in self._models:
            self._models[rules] = ChatModel(
                folder=self._folder,
                special_tokens=self._tokenizers.of(rules).recipe.special_tokens,
                templates=self._templates.named,
                processor_template=self._templates.processor,
                is_template_chosen=self._templates.is_chosen,
            )
        return self._models[rules]

    def needs_engine(self, rules: ChatRules) -> str | None:
        """Why that engine's chats are not what `prompts` makes of them with the Jinja template, if they are not."""
        return rules.needs_engine(self.chat_model(rules))

    def prompts(self, path: str, body: dict[str, Any], rules: ChatRules = OWN_RULES) -> list[Prompt]:
        """The prompts that an engine makes of a body sent to `path`.

        An error with the code `not_renderable` means that the engine may serve the body all the same.
        """
        expect(body, dict, "body")
        try:
            prompts = self.completion(body, rules) if path == COMPLETIONS else [self._chat(path, body, rules)]
        except OwnLimitError as error:
            if rules.is_stock:
                raise not_renderable(error.message, error.param) from error
            raise
        limit = rules.kept_tokens(body)
        if limit and any(prompt.token_count > limit for prompt in prompts):
            raise not_renderable("The engine will cut this prompt short.", "truncate_prompt_tokens")
        return prompts

    def render(self, body: dict[str, Any]) -> list[Prompt]:
        return self.prompts(CHAT if "messages" in expect(body, dict, "body") else COMPLETIONS, body)

    def chat(self, body: dict[str, Any]) -> Prompt:
        return self.prompts(CHAT, body)[0]

    def chat_text(self, body: dict[str, Any]) -> str:
        return OWN_RULES.chat(CHAT, expect(body, dict, "body"), self.chat_model(OWN_RULES)).text()

    def local_chat(self, body: dict[str, Any], rules: ChatRules, kept: list[Any] | None = None) -> LocalChat | None:
        """A chat's text, if it is only that text's tokens, and its messages are rendered as `locality` says.

        `kept` are some of its messages, to be rendered in their place.
        """
        sent = required(body, "messages", list)
        if not self._has_local_template or body.get("continue_final_message"):
            return None
        if rules.given_tokens(body) or rules.kept_tokens(body):
            return None
        if any(type(each) is not dict or each.get("role") not in _TURNS for each in sent[1:]) or mark_media(body):
            return None
        salt = self._salt(body, rules)
        if salt.tokenizer and not self.chunks.can_cut(salt.tokenizer):
            return None
        chat = rules.chat(CHAT, body | {"messages": kept} if kept else body, self.chat_model(rules))
        if not chat.template.is_local or chat.adds_special_tokens or chat.is_reordered:
            return None
        day = None
        if chat.template.mentions("strftime_now"):
            now = datetime.now()
            day = now.date()
            if (now - _MIDNIGHT_MARGIN).date() != (now + _MIDNIGHT_MARGIN).date():
                return None
        text = chat.text()
        self._check_text(text, "messages")
        question = chat.template.last_question(chat.messages)
        return None if question is None else LocalChat(text, salt, chat.variables, question >= HEAD_MESSAGES, day)

    def completion(self, body: dict[str, Any], rules: ChatRules = OWN_RULES) -> list[Prompt]:
        """One prompt for text or token ids, and one for each member of a batch of either."""
        prompt = expect(body, dict, "body").get("prompt")
        if rules.is_stock and body.get("prompt_embeds") is not None:
            raise not_renderable("Embeddings have no tokens.", "prompt_embeds")
        salt = self._salt(body, rules)
        add_special_tokens = rules.completion_adds_special_tokens(body)
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            self._check_length(sum(len(item) for item in prompt if isinstance(item, str)), "prompt")
            return [
                self._from_item(item, add_special_tokens, f"prompt[{index}]", salt) for index, item in enumerate(prompt)
            ]
        return [self._from_item(prompt, add_special_tokens, "prompt", salt)]

    def _chat(self, path: str, sent: dict[str, Any], rules: ChatRules) -> Prompt:
        model = self.chat_model(rules)
        salt = self._salt(sent, rules)
        body = sent if path == CHAT else rules.convert(path, sent, model)
        if given := rules.given_tokens(body):
            param, tokens = given
            return self._from_item(tokens, False, param, salt)
        marked = mark_media(body) if rules.is_stock else None
        chat = rules.chat(path, marked or body, model)
        text = chat.text()
        if not marked and not chat.answer:
            return self._from_text(text, chat.adds_special_tokens, "messages", salt)
        self._check_text(text + chat.answer, "messages")
        encode = functools.partial(self.chunks.encode, salt=salt)
        answer = encode(chat.answer)
        if not marked:
            return Prompt(encode(text) + answer)
        certain, rest = split_at_media(text, chat.text(without_marks(chat.messages)), encode)
        return Prompt(self._encode(certain, chat.adds_special_tokens, salt), rest + answer)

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
        if not (client and isinstance(client, str)):
            return Salt(b"", tokenizer)
        return Salt(sha256(client.encode(errors="surrogatepass")).digest(), tokenizer)

    def _check_length(self, chars: int, param: str) -> None:
        if chars > self._max_chars:
            raise RequestError(f"`{param}` is over {self._max_chars} characters.", code="too_long", param=param)

    def _check_text(self, text: str, param: str) -> None:
        self._check_length(len(text), param)
        try:
            if not text.isascii():
                text.encode()
        except UnicodeEncodeError as error:
            message = f"`{param}` holds half of a surrogate pair, which is not text."
            raise RequestError(message, param=param) from error
        if self._context_tokens and len(text) > LONG_CHARS_PER_TOKEN * self._context_tokens:
            self._measure(text, self._context_tokens, param)

    def _measure(self, text: str, context_tokens: int, param: str) -> None:
        """Each cut may add a token or two, so only twice the context proves that the text cannot fit."""
        tokens = 0
        for start in range(0, len(text), MEASURED_CHARS):
            tokens += len(self.tokenizer.encode(text[start : start + MEASURED_CHARS]))
            if tokens > 2 * context_tokens:
                message = (
                    f"`{param}` has {len(text)} characters, and the model's context holds {context_tokens} tokens."
                )
                raise RequestError(message, code="context_length_exceeded", param=param)


def prompt_tokens(model: str, body: dict[str, Any]) -> list[int]:
    """The tokens that a worker serving `model`, a hub name or a folder, makes of a chat or completion body."""
    prompts = _renderer_of(model).render(body)
    if len(prompts) > 1:
        raise RequestError("Give one prompt at a time.", param="prompt")
    return unpack_tokens(prompts[0].tokens).tolist()


@functools.lru_cache(maxsize=4)
def _renderer_of(model: str) -> Renderer:
    return Renderer.load(fetch_model(model, weights=False))
