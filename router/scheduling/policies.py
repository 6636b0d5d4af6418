"""The rules that choose among scored candidates: ours, and a user's behind a guard."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ..config.policy_names import DEFAULT_POLICY
from .cost import Candidate
from .request import TokenizedRequest

log = logging.getLogger("warmroute.policy")

LOGGED_FAULTS = 10  # of each policy; the rest are only counted

Key = Callable[[Candidate, TokenizedRequest], tuple[float, ...]]


class Policy(Protocol):
    """The same shape as `warmroute.Policy`."""

    def choose(self, request: TokenizedRequest, candidates: Sequence[Candidate]) -> Candidate: ...


class LowestKey:
    """One of ours. Among equals it takes the worker that ranks first for the request, alike on every router."""

    def __init__(self, key: Key, seed: int, turn: Callable[[], int], *, has_affinity: bool) -> None:
        """`turn` gives the number of requests sent so far."""
        self._key = key
        self._seed = seed
        self._has_affinity = has_affinity  # if not, it must not gain one by its ties
        self._turn = turn

    def choose(self, request: TokenizedRequest, candidates: Sequence[Candidate]) -> Candidate:
        keys = [self._key(candidate, request) for candidate in candidates]
        lowest = min(keys)
        tied = [candidate for candidate, key in zip(candidates, keys, strict=True) if key == lowest]
        if len(tied) == 1:
            return tied[0]
        tie_key = (request.key if self._has_affinity else self._turn()) ^ self._seed
        return min(tied, key=lambda candidate: candidate.worker.rank(tie_key))


_KEYS: dict[str, Key] = {
    "cache_aware": lambda candidate, request: (candidate.cost_s,),
    "longest_match": lambda candidate, request: (-candidate.match.tokens, candidate.worker.requests),
    "least_load": lambda candidate, request: (candidate.worker.requests,),
    "round_robin": lambda candidate, request: (candidate.worker.last_turn,),
    "consistent_hash": lambda candidate, request: (candidate.worker.rank(request.traits.conversation or request.key),),
}
BASELINE_POLICIES = ("least_load", "round_robin")  # chosen for having no affinity
MATCHING_POLICIES = ("cache_aware", "longest_match")


class Policies:
    """Every policy that a router can use, by name."""

    def __init__(self, users: Mapping[str, Policy] | None = None, seed: int = 0) -> None:
        self.faults: Counter[str] = Counter()  # the choices that each user's policy has failed to make
        self.turn = 0  # the number of requests sent so far
        self._ours: dict[str, Policy] = {
            name: LowestKey(key, seed, lambda: self.turn, has_affinity=name in MATCHING_POLICIES)
            for name, key in _KEYS.items()
        }
        self.users = {} if users is None else users  # its owner may add to it

    def is_ours(self, name: str) -> bool:
        return name in self._ours

    def holds(self, name: str) -> bool:
        """Whether its requests wait at the router for their worker. Those of a baseline go at once."""
        if name in self._ours:
            return name == DEFAULT_POLICY
        return bool(getattr(self.users.get(name), "holds", True))

    def choose(self, name: str, request: TokenizedRequest, candidates: list[Candidate]) -> tuple[Candidate, str]:
        """The choice, and the name of the policy that made it. A request with no prompt goes by load."""
        if name not in self._ours:
            if chosen := self._ask_user(name, request, candidates):
                return chosen, name
            name = DEFAULT_POLICY
        policy = self._ours[name if request.prompts else "least_load"]
        return policy.choose(request, candidates), name

    def _ask_user(self, name: str, request: TokenizedRequest, candidates: list[Candidate]) -> Candidate | None:
        """Whatever the policy does, the request is served."""
        if request.failed_policy:
            return None
        try:
            if name not in self.users:
                raise LookupError("this router has no policy of that name")
            chosen = self.users[name].choose(request, list(candidates))
            if not any(chosen is candidate for candidate in candidates):
                raise TypeError(f"it returned a {type(chosen).__name__} that is not one of its candidates")
        except Exception as error:
            request.failed_policy = True
            self.faults[name] += 1
            if self.faults[name] <= LOGGED_FAULTS:
                log.error("the policy %s failed, so %s decides: %s", name, DEFAULT_POLICY, _describe(error))
            return None
        return chosen


def _describe(error: Exception) -> str:
    """With the line that raised it."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    in_policy = frame is not None and frame is not error.__traceback__
    where = f" at {frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}" if frame and in_policy else ""
    return f"{type(error).__name__}{where}: {error}"
