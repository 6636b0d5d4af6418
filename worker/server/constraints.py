"""Compiles grammars with llguidance, off the event loop, into the constraints that the engine obeys."""

import asyncio
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ..engine.request import Constraint
from ..protocol.errors import RequestError, SetupError
from ..rendering.tokenizer import Tokenizer
from .grammar import Grammar
from .output_rules import OutputRules
from .reasoning import Thinking

COMPILE_TIMEOUT_S = 5.0
COMPILING_THREADS = 8
# The compiler recurses along a schema's references, and running out of stack would end the process. This is enough for
# any schema within `MAX_SCHEMA_BYTES`, and only what is touched takes memory.
_STACK_BYTES = 256 << 20
_LIMITS = LLParserLimits(verbose_errors=False)

_Result = TypeVar("_Result")


class GrammarCompiler:
    """Building it holds the GIL for up to a second, so that is done before the worker serves."""

    def __init__(
        self, definition: str, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int], tool_format: str | None
    ) -> None:
        """`definition` is the text of the model's tokenizer.json. Raises SetupError if llguidance cannot read it."""
        try:
            self._vocabulary = LLTokenizer(definition, max(vocab_size, tokenizer.vocab_size), sorted(end_ids) or None)
        except ValueError as error:
            raise SetupError(f"llguidance cannot read this model's tokenizer: {error}") from None
        self._tokenizer = tokenizer
        self._grammar = Grammar(self._special_id, tool_format)
        self._free_threads = asyncio.Semaphore(COMPILING_THREADS)

    async def constraints(self, rules: OutputRules, thinking: Thinking, count: int) -> list[Constraint]:
        """One for each of a request's choices. Raises RequestError."""
        await self._free_threads.acquire()
        compiled = asyncio.wrap_future(_on_deep_stack(partial(self._compile, rules, thinking, count)))
        compiled.add_done_callback(self._free_thread)
        try:
            return await asyncio.wait_for(asyncio.shield(compiled), COMPILE_TIMEOUT_S)
        except TimeoutError:
            raise _refusal(rules.param, f"it took over {COMPILE_TIMEOUT_S:g} s to compile") from None

    def _free_thread(self, compiled: "asyncio.Future[list[Constraint]]") -> None:
        compiled.exception()  # its request may have left
        self._free_threads.release()

    def _compile(self, rules: OutputRules, thinking: Thinking, count: int) -> list[Constraint]:
        matcher = LLMatcher(self._vocabulary, self._grammar.write(rules, thinking), log_level=0, limits=_LIMITS)
        mask = _mask(matcher, rules.param)
        matchers = [matcher, *(matcher.deep_copy() for _ in range(count - 1))]
        return [Constraint(mask, partial(_advance, each, rules.param)) for each in matchers]

    def _special_id(self, tag: str) -> int | None:
        token = self._tokenizer.token_id(tag)
        return token if token is not None and self._vocabulary.is_special_token(token) else None


def _on_deep_stack(work: Callable[[], _Result]) -> Future[_Result]:
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # a panic in Rust is no Exception
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(str(error)))

    usual_bytes = threading.stack_size(_STACK_BYTES)
    try:
        threading.Thread(target=run, name="grammar-compiler", daemon=True).start()
    except RuntimeError as error:
        future.set_exception(error)
    finally:
        threading.stack_size(usual_bytes)
    return future


def _advance(matcher: LLMatcher, param: str, token: int) -> bytes:
    matcher.consume_token(token)
    return _mask(matcher, param)


def _mask(matcher: LLMatcher, param: str) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0]
        raise _refusal(param, reason.rpartition("failed to compile JSON schema: ")[2][:300])
    return mask


def _refusal(param: str, reason: str) -> RequestError:
    return RequestError(f"the schema in `{param}` cannot be enforced: {reason}", param=param, code="invalid_schema")
