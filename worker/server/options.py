"""The generation options of a request that this worker obeys."""

import secrets
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ..cache.pins import PinSpec
from ..engine.plan import Sampling
from ..protocol.errors import RequestError, SetupError
from ..protocol.pins import request_pin_ttl_s
from ..rendering.chat import without_nulls
from ..rendering.model_files import read_config

_DEFAULTED = "temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty".split()
_CHOICE_SEED_STRIDE = 0xD1B54A32D192ED03  # far from 1, so that the choices of neighbouring seeds differ

Count = Annotated[int, Meta(ge=1)]
StopString = Annotated[str, Meta(max_length=1024)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
LogitBias = Annotated[dict[str, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)]


class StreamOptions(Struct):
    """A request's `stream_options`."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(Struct, dict=True):
    """A request's fields beside its prompt, with their valid ranges. None means that the field was not given."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: LogitBias | None = None
    logprobs: bool | TopLogprobs | None = None
    top_logprobs: TopLogprobs | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    return_token_ids: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    parallel_tool_calls: bool | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    pin_prefix: bool | Annotated[int, Meta(ge=0)] | None = None
    pin_ttl_s: Annotated[float, Meta(ge=0)] | None = None
    return_cached_tokens_details: bool | None = None
    return_block_hashes: bool | None = None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def sampling(self, choice: int = 0) -> Sampling:
        return Sampling(
            temperature=self._temperature,
            top_p=self.top_p or 1.0,
            top_k=max(0, self.top_k or 0),
            seed=secrets.randbits(64) if self.seed is None else (self.seed + choice * _CHOICE_SEED_STRIDE) % 2**64,
            min_p=self.min_p or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            repetition_penalty=self.repetition_penalty or 1.0,
            logit_bias=self._biases,
            logprobs=self.reported_logprobs,
        )

    @property
    def reported_logprobs(self) -> int | None:
        """Chat asks with `logprobs: true` and `top_logprobs`; completions, with a number, which may be 0."""
        if self.logprobs is None or self.logprobs is False:
            if self.top_logprobs:
                raise RequestError("`top_logprobs` needs `logprobs: true`", param="top_logprobs")
            return None
        if self.logprobs is True:
            return self.top_logprobs or 0
        return self.logprobs

    @property
    def _temperature(self) -> float:
        if self.top_p == 0:  # only the likeliest token is left, which is greedy
            return 0.0
        return 1.0 if self.temperature is None else self.temperature

    @cached_property
    def _biases(self) -> tuple[tuple[int, float], ...]:
        biases = self.logit_bias or {}
        if not all(key.isascii() and key.isdigit() and len(key) < 11 for key in biases):
            raise RequestError("the keys of `logit_bias` must be token ids", param="logit_bias")
        return tuple({int(key): amount for key, amount in biases.items()}.items())

    def pin(self, prompt_tokens: int) -> PinSpec | None:
        if not self.pin_prefix:
            return None
        tokens = prompt_tokens if self.pin_prefix is True else min(self.pin_prefix, prompt_tokens)
        return PinSpec(tokens, ttl_s=request_pin_ttl_s(self.pin_ttl_s))


class Defaults(Struct, frozen=True):
    """What a model's generation_config.json gives a request that does not say."""

    sampling: dict[str, Any] = {}
    max_tokens: int | None = None

    @classmethod
    def read(cls, folder: Path) -> "Defaults":
        path = folder / "generation_config.json"
        file = without_nulls(read_config(path))
        sampling = {name: file[name] for name in _DEFAULTED if name in file}
        try:
            options = parse_options(sampling | {"max_tokens": file.get("max_new_tokens")})
        except RequestError as error:
            problem = error.message.removeprefix("invalid request: ")
            raise SetupError(f"{path} is not valid: {problem}; --no-generation-config leaves it unread") from None
        return cls(sampling, options.max_tokens)


def parse_options(body: dict[str, Any], defaults: Defaults | None = None) -> Options:
    try:
        return msgspec.convert(defaults.sampling | without_nulls(body) if defaults else body, Options)
    except msgspec.ValidationError as error:
        param = str(error).partition("`$.")[2].rstrip("`") or None
        raise RequestError(f"invalid request: {error}", param=param) from None


def tool_names(body: dict[str, Any]) -> frozenset[str]:
    """The functions that the model may call."""
    tools = body.get("tools")
    if not isinstance(tools, list) or body.get("tool_choice") == "none":
        return frozenset()
    functions = [tool.get("function") for tool in tools if isinstance(tool, dict)]
    return frozenset(str(function.get("name")) for function in functions if isinstance(function, dict))
