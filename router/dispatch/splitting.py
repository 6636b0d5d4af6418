"""Which prefill workers one request may use, and which workers can serve it with those."""

from collections.abc import Collection

from msgspec.structs import replace

from worker.engines.transfers import TRANSFERS
from worker.protocol.errors import RequestError
from worker.rendering.chat import GENERATING_PATHS

from ..scheduling.breakers import Breakers
from ..scheduling.disaggregation import Prefillers
from ..scheduling.request import TokenizedRequest
from ..scheduling.worker_view import WorkerView


class Splitting:
    """For a request to a model that has prefill pools."""

    def __init__(self, path: str, takes_two_legs: bool, breakers: Breakers, salted_path: str | None = None) -> None:
        self.has_fallen_back = False  # after a handoff that failed, the request is served unsplit where it can be
        self._path = path.rstrip("/")
        self._takes_two_legs = takes_two_legs
        self._breakers = breakers
        self._salted_path = salted_path

    def prefillers(
        self, ready: Prefillers, request: TokenizedRequest, tried: Collection[WorkerView], now_s: float
    ) -> Prefillers:
        workers = [each for each in ready.workers if each not in tried and self._may_use(each, ready, request)]
        needed = [each for each in workers if each.peering.needs_partner]
        sound = self._breakers.open_to_requests(workers, now_s)
        return replace(ready, workers=sound or (self._breakers.admitted(needed, now_s) if needed else []))

    def servers(self, workers: list[WorkerView], prefillers: Prefillers, request: TokenizedRequest) -> list[WorkerView]:
        """Those that need no partner, or have one. Raises RequestError if that leaves none."""
        if self._path not in GENERATING_PATHS or not request.prompts:
            return workers
        pairings = prefillers.by_pairing()
        able = [each for each in workers if not each.peering.needs_partner or each.peering.pairing in pairings]
        if able or not workers:
            return workers if len(able) == len(workers) else able
        if not self._takes_two_legs:
            message = "these engines serve only split requests, which only the router's own inference port can send"
            raise RequestError(message, status=501, code="cannot_split")
        if request.traits.skips_cache:
            message = "the prompt's logprobs would stay on the prefill worker: ask for none, or use a pool of role both"
            raise RequestError(message, code="cannot_split")
        message = "no prefill worker is ready for this model's decode workers"
        raise RequestError(message, status=503, code="no_worker", headers={"Retry-After": "1"})

    def last_resort(self, ready: Prefillers | None) -> list[WorkerView]:
        """Once every other worker has failed the request, the prefill workers serve it whole, if they can."""
        self.has_fallen_back = True
        return [each for each in ready.workers if not each.peering.needs_partner] if ready else []

    def _may_use(self, worker: WorkerView, ready: Prefillers, request: TokenizedRequest) -> bool:
        transfer, traits = TRANSFERS.get(worker.peering.transfer or ""), request.traits
        if not (transfer and self._takes_two_legs and self._path in transfer.paths and request.prompts):
            return False
        if traits.skips_cache or (self._salted_path and not worker.obeys_salt.get(self._salted_path)):
            return False
        if transfer.is_joint:
            return True
        is_one_sequence = traits.choices == 1 and not traits.beams  # vLLM hands over only one
        is_stateless = not (traits.stored.named or traits.stored.starts_job)
        return is_one_sequence and is_stateless and ready.mode != "never" and not self.has_fallen_back
