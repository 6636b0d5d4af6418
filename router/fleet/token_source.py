"""Who makes the tokens for one worker: the router's own tokenizer, or the worker's `/tokenize`."""

from typing import Literal

from msgspec import Struct

from worker.engines import EngineProfile
from worker.rendering.renderer import Renderer

from ..config.schema import TokenizerMode
from .pool import TokenizationProfile

Source = Literal["local", "engine", "none"]

ASKS = "so the router asks its /tokenize"
_REMEDY = "give both the same --model, --revision and --chat-template"


class Verdict(Struct, frozen=True):
    """What a worker's `/tokenize` has shown."""

    unusable: str | None = None  # why it cannot be asked
    answers: int = 0  # a digest of its answers to the probes: workers that agree on them may answer for each other
    difference: str | None = None  # where its tokens are not the router's


class TokenSource(Struct, frozen=True):
    """The choice for one worker. With `none`, its prompts are matched on their text."""

    source: Source
    tokenization: TokenizationProfile
    problem: str | None = None


class Facts(Struct, frozen=True):
    """All that the choice depends on."""

    mode: TokenizerMode
    renderer: Renderer | None
    engine: EngineProfile
    verdict: Verdict | None  # None until the probes are answered
    mismatch: str | None  # between the fingerprint in the worker's feed and the router's
    has_feed: bool


def choose_source(facts: Facts) -> TokenSource:
    renderer = facts.renderer
    verdict = facts.verdict
    own = TokenizationProfile(renderer, facts.engine)
    if verdict is None or verdict.unusable or facts.mode == "local":
        return _without_engine(facts)
    asked = TokenizationProfile(None, facts.engine, verdict.answers)
    if facts.mode == "engine":
        return TokenSource("engine", asked)
    if renderer is None:
        # Without a feed there is nothing for exact tokens to match, and text costs the engine no call.
        return TokenSource("engine", asked) if facts.has_feed else TokenSource("none", own)
    if renderer.needs_engine(facts.engine.chat):
        return TokenSource("engine", asked)
    if reason := verdict.difference or facts.mismatch:
        return TokenSource("engine", asked, f"{reason}, {ASKS}; {_REMEDY}")
    return TokenSource("local", own)


def _without_engine(facts: Facts) -> TokenSource:
    """The choice when the worker's /tokenize cannot or may not be asked."""
    renderer = facts.renderer
    verdict = facts.verdict
    own = TokenizationProfile(renderer, facts.engine)
    text = TokenizationProfile(None, facts.engine)
    cannot_ask = verdict.unusable if verdict and facts.mode != "local" else None
    if renderer is None:
        wanted = cannot_ask and (facts.mode == "engine" or facts.has_feed)
        return TokenSource("none", text, f"{cannot_ask}, so prompts are matched on their text" if wanted else None)
    if facts.mismatch:
        return TokenSource("local", own, f"{facts.mismatch}, so it is matched approximately; {_REMEDY}")
    if verdict and verdict.difference:
        return TokenSource("local", own, f"{verdict.difference}; {_REMEDY}, or use --tokenizer auto")
    reason = renderer.needs_engine(facts.engine.chat) if cannot_ask else None
    if reason:
        return TokenSource("none", text, f"{reason}, and {cannot_ask}, so prompts are matched on their text")
    if cannot_ask and facts.mode == "engine":
        return TokenSource("local", own, f"{cannot_ask}, so the router uses its own tokenizer")
    return TokenSource("local", own)
