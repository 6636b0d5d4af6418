"""A model's chat templates: where they are stored, and the Jinja environment that transformers gives them."""

import functools
import json
import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ..files.text_files import load_text
from ..protocol.errors import RequestError, SetupError
from .content_loops import content_owners, loops_over_content, members_read
from .last_question import Search, find_search
from .locality import is_local
from .model_files import read_config
from .unrenderable import OwnLimitError

_END_MARK = "WARMROUTE_END_OF_FINAL_MESSAGE"
_LATE_RULE = "WARMROUTE_LATE_SYSTEM_MESSAGE"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_TEXT_METHODS = frozenset(("startswith", "endswith", "strip", "lstrip", "rstrip", "split"))
_SAFE_ATTRIBUTES: dict[type, frozenset[str]] = {
    LoopContext: frozenset(("first", "last", "index", "index0", "revindex0")),
    str: _TEXT_METHODS,
}


class ChatTemplate:
    """One compiled template, and what its source says about the messages it expects."""

    def __init__(self, source: str) -> None:
        tree = _ENVIRONMENT.parse(source)
        self.takes_parts = loops_over_content(tree)
        self.knows_developer = "'developer'" in source or '"developer"' in source
        self.content_owners = content_owners(tree)
        search = find_search(tree)
        self.is_local = is_local(tree, search)
        self._question_finder = _question_finder(search) if search and self.is_local else None
        self.source = source
        self._members = members_read(tree)
        self._mentions: dict[str, bool] = {}
        self._variables = meta.find_undeclared_variables(tree)
        self._compiled = _compiled(source)

    def reads_member(self, name: str) -> bool:
        return name in self._members

    def last_question(self, messages: list[dict[str, Any]]) -> int | None:
        """Its position, by a local template's own search. None if that finds none, and 0 if there is no search."""
        found = self._question_finder.render(messages=messages) if self._question_finder else "0"
        return int(found) if found else None

    def mentions(self, word: str) -> bool:
        if word not in self._mentions:
            self._mentions[word] = word in self.source
        return self._mentions[word]

    @property
    def accepts_late_system(self) -> bool:
        return self._late_system_prompt is not None

    @property
    def shows_late_system(self) -> bool:
        return _LATE_RULE in (self._late_system_prompt or "")

    @functools.cached_property
    def _late_system_prompt(self) -> str | None:
        """Engines try this in bare Jinja, so a template that needs transformers' additions fails it too."""
        turns = [("system", "a"), ("user", "b"), ("system", _LATE_RULE), ("user", "c")]
        bare = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return bare.from_string(self.source).render(messages=messages, add_generation_prompt=False)
        except Exception:
            return None

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        context = {name: value for name, value in variables.items() if name in self._variables}
        try:
            return self._compiled.render(context | {"messages": messages})
        except Exception as error:
            # A template is a program run on the client's data, and can fail in any way that Python can.
            reason = str(error).encode(errors="backslashreplace").decode()
            raise OwnLimitError(f"The model's chat template refused the request: {reason}", param="messages") from error

    def render_unfinished(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """The prompt up to the end of the last message's text, for the model to continue."""
        *earlier, last = messages
        content = last["content"]
        if not isinstance(content, str) and not (content and "text" in content[-1]):
            raise RequestError("The last message has no text to continue.", param="continue_final_message")
        text = content if isinstance(content, str) else content[-1]["text"]
        # The space after the mark shows whether the template trims messages.
        marked = f"{text}{_END_MARK} "
        content = marked if isinstance(content, str) else [*content[:-1], content[-1] | {"text": marked}]
        before, mark, after = self.render([*earlier, last | {"content": content}], variables).rpartition(_END_MARK)
        if not mark or text.strip() not in before:
            raise RequestError(
                "The model's chat template rewrites the last message, so it cannot be continued.",
                param="continue_final_message",
            )
        return before if after.startswith(" ") else before.rstrip()


def _question_finder(search: Search) -> jinja2.Template:
    tree = _ENVIRONMENT.parse(
        "{% for m in messages[::-1] %}{% if m %}{{ loop.revindex0 }}{% break %}{% endif %}{% endfor %}"
    )
    [loop], [branch] = tree.find_all(nodes.For), tree.find_all(nodes.If)
    loop.target, branch.test = search.loop.target, search.test
    return _compiled(tree)


def _compiled(source: str | nodes.Template) -> jinja2.Template:
    template = _ENVIRONMENT.from_string(source)
    template.globals = dict(template.globals)  # each rendering copies it, and a ChainMap is slow at that
    return template


def read_template_sources(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """The templates by name. Jinja files replace those in tokenizer_config.json; chat_template.json comes last."""
    files = {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files = {"default": folder / "chat_template.jinja"} | {name: files[name] for name in files.keys() - {"default"}}
    if files:
        return {name: load_text(path) for name, path in files.items()}
    stored = tokenizer_config.get("chat_template") or read_config(folder / "chat_template.json").get("chat_template")
    try:
        if isinstance(stored, list):
            stored = {entry["name"]: entry["template"] for entry in stored}
        named = {"default": stored} if isinstance(stored, str) else stored or {}
        return {name: source.replace("\r\n", "\n") for name, source in named.items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise SetupError(f"chat_template in {folder} must be a string, or a list of names and templates") from error


def read_processor_source(folder: Path) -> str | None:
    """The template that a multimodal model's processor has from chat_template.json, which outranks its other files."""
    source = read_config(folder / "chat_template.json").get("chat_template")
    return source.replace("\r\n", "\n") if isinstance(source, str) else None


def read_chosen_template(setting: str) -> str:
    """The source that `--chat-template` gives: a file's path, or the template itself."""
    path = os.path.expanduser(setting)
    if os.path.isfile(path):
        return load_text(Path(path))
    if not any(char in setting for char in "{}\n"):
        raise SetupError(f"there is no chat template at {setting!r}: give a Jinja file's path, or the template itself")
    return setting.replace("\r\n", "\n")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only outputs its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, keeps the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Answers the commonest lookups as the sandbox would, without its checks, which are half of a rendering."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict:
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        elif attribute in _SAFE_ATTRIBUTES.get(type(obj), ()):
            return getattr(obj, attribute)
        elif type(obj) is Namespace and not attribute.startswith("_"):
            found = getattr(obj, attribute, None)
            if type(found) in (bool, int, str):
                return found
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (
            type(function) is BuiltinMethodType
            and type(function.__self__) is str
            and function.__name__ in _TEXT_METHODS
        ):
            keywords.pop("_loop_vars", None)
            keywords.pop("_block_vars", None)
            return function(*arguments, **keywords)
        return super().call(context, function, *arguments, **keywords)


_ENVIRONMENT = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
