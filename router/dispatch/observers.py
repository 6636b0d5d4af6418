"""The parts of a live router that learn from its attempts."""

import time
from collections.abc import Mapping

from ..prompts.samples import TokenSample, TokenSampler
from ..scheduling.shadow import Shadow
from ..scheduling.worker_view import InFlightRequest
from ..telemetry.recent_hashes import RecentHashes
from ..telemetry.recorder import Recorder
from ..warmup.hot_prefixes import HotPrefix, HotPrefixes
from ..warmup.pin_tenants import PinTenants
from ..warmup.request_pins import RequestPins
from .attempt import Attempt, Observer
from .contract import Facts


class HotPrefixWatch(Observer):
    """Finds the prefixes that many conversations share, for warming new workers."""

    def __init__(self, prefixes: HotPrefixes) -> None:
        self._prefixes = prefixes

    def began(self, attempt: Attempt, now_s: float) -> bool:
        decision = (attempt.prefill or attempt).decision
        if not (attempt.is_first and decision.branch_point and attempt.route):
            return False
        return self._prefixes.note_use(decision.branch_point, decision.best.match.tokens, now_s)

    def saw_body(self, attempt: Attempt, body: bytes, credentials: Mapping[str, str], now_s: float) -> None:
        assert attempt.route is not None
        decision = (attempt.prefill or attempt).decision
        seen = HotPrefix(attempt.route.name, attempt.record.path, decision.best.match.tokens, body)
        self._prefixes.note_body(decision.branch_point, seen, now_s)


class PinSenderWatch(Observer):
    """Notes the tenants that send a pin's prefix."""

    def __init__(self, tenants: PinTenants) -> None:
        self._tenants = tenants

    def prefill_done(self, attempt: Attempt, now_s: float) -> None:
        if attempt.caller.isolated:
            self._tenants.note_sent(attempt.tokenized, attempt.caller.tenant, now_s)


class RequestPinWatch(Observer):
    """Has the router keep a prefix warm, for a request that pins it on an engine which cannot."""

    def __init__(self, pins: RequestPins) -> None:
        self._pins = pins
        self._bodies: dict[Attempt, bytes] = {}

    def began(self, attempt: Attempt, now_s: float) -> bool:
        return self._pins.keeps_for((attempt.prefill or attempt).worker, attempt.active.request, now_s)

    def saw_body(self, attempt: Attempt, body: bytes, credentials: Mapping[str, str], now_s: float) -> None:
        self._bodies[attempt] = body

    def ended(self, attempt: Attempt, facts: Facts, now_s: float) -> None:
        body = self._bodies.pop(attempt, None)
        if body and attempt.has_output:
            self._pins.add((attempt.prefill or attempt).worker, attempt.active.request, body, now_s)


class HashKeeping(Observer):
    """For `/cache/requests`."""

    def __init__(self, recent: RecentHashes) -> None:
        self._recent = recent

    def began(self, attempt: Attempt, now_s: float) -> bool:
        self._recent.keep(attempt.record.id, attempt.active.request, attempt.worker.kv_cache.block_size)
        return False


class TokenSampling(Observer):
    """Has some served requests' tokens compared with their engine's."""

    def __init__(self, sampler: TokenSampler) -> None:
        self._sampler = sampler
        self._samples: dict[Attempt, TokenSample] = {}

    def began(self, attempt: Attempt, now_s: float) -> bool:
        return self._sampler.wants(attempt.active.request, now_s)

    def saw_body(self, attempt: Attempt, body: bytes, credentials: Mapping[str, str], now_s: float) -> None:
        self._samples[attempt] = TokenSample(attempt.record.path, body, credentials)

    def ended(self, attempt: Attempt, facts: Facts, now_s: float) -> None:
        sample = self._samples.pop(attempt, None)
        if attempt.has_output:
            self._sampler.note_reply(sample, attempt.worker, attempt.active.request, facts.usage.prompt_tokens)


class ShadowPlacement(Observer):
    """For --observe: places each request a second time, as `cache_aware` would."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._twins: dict[Attempt, InFlightRequest] = {}

    def began(self, attempt: Attempt, now_s: float) -> bool:
        workers = [candidate.worker for candidate in attempt.decision.candidates]
        self._twins[attempt] = self._shadow.begin(attempt.tokenized, workers, now_s)
        return False

    def prefill_done(self, attempt: Attempt, now_s: float) -> None:
        self._shadow.first_token(self._twins[attempt], now_s)

    def ended(self, attempt: Attempt, facts: Facts, now_s: float) -> None:
        cached_tokens = facts.usage.cached_tokens
        if cached_tokens is None:
            cached_tokens = attempt.active.match.tokens
        self._shadow.finish(self._twins.pop(attempt), facts.usage.prompt_tokens, cached_tokens, now_s)


class TraceRecording(Observer):
    """For --record-trace."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def ended(self, attempt: Attempt, facts: Facts, now_s: float) -> None:
        if attempt.has_output and attempt.tokenized.prompts:
            arrived_at = time.time() - (now_s - attempt.record.arrival_s)
            self._recorder.record(attempt.tokenized, arrived_at, facts.usage.output_tokens or 0)
