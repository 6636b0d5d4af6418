"""What becomes of each pool between two revisions of a model."""

from msgspec import Struct
from msgspec.structs import replace

from ..config.schema import ModelSpec, PoolSpec
from ..scheduling.traffic_split import Role


class PoolTransition(Struct, frozen=True):
    """One pool's share of the traffic before and after. The spec has the model's tokenizer filled in."""

    pool: PoolSpec
    before: float
    after: float

    @property
    def role(self) -> Role:
        if abs(self.after - self.before) < 1e-9:
            return "kept"
        return "new" if self.after > self.before else "old"

    def share(self, progress: float) -> float:
        return self.before + (self.after - self.before) * progress


def pools_of(model: ModelSpec) -> dict[PoolSpec, float]:
    """Each pool's share of the model's traffic. Prefill pools share the prompts that are split, and the rest all."""
    return _shares({_inherit(pool, model): pool.weight for pool in model.pools})


def transitions(old: ModelSpec | None, new: ModelSpec) -> list[PoolTransition]:
    """The new revision's pools come first. The first pools of a role start at once, and its last stop at once."""
    after = pools_of(new)
    left = pools_of(old or new)
    before = {}
    for pool in after:
        earlier = next((each for each in left if continues(each, pool)), None)
        before[pool] = left.pop(earlier) if earlier else 0.0
    has_prefill = any(pool.role == "prefill" for pool in after)
    before |= {pool: share for pool, share in left.items() if has_prefill or pool.role != "prefill"}
    shares = _shares(before)
    for is_prefill in (False, True):
        if not any(share for pool, share in shares.items() if (pool.role == "prefill") == is_prefill):
            shares |= {pool: share for pool, share in after.items() if (pool.role == "prefill") == is_prefill}
    return [PoolTransition(pool, share, after.get(pool, 0.0)) for pool, share in shares.items()]


def _shares(weights: dict[PoolSpec, float]) -> dict[PoolSpec, float]:
    totals = {False: 0.0, True: 0.0}
    for pool, weight in weights.items():
        totals[pool.role == "prefill"] += weight
    return {pool: weight and weight / totals[pool.role == "prefill"] for pool, weight in weights.items()}


def continues(old: PoolSpec, new: PoolSpec) -> bool:
    """Whether it is the same pool, perhaps with more or fewer workers. Otherwise the one replaces the other."""
    if old.name != new.name:
        return False
    if old.urls is not None and new.urls is not None:
        return not set(old.urls).isdisjoint(new.urls) or not (old.urls or new.urls)
    if old.local and new.local:
        return _model_files(old) == _model_files(new) and old.local.args == new.local.args
    return _discovery(old) == _discovery(new) and any(each is not None for each in _discovery(old))


def _model_files(pool: PoolSpec) -> tuple[object, ...]:
    return pool.source, pool.revision, pool.chat_template


def _discovery(pool: PoolSpec) -> tuple[object, ...]:
    return pool.leases, pool.dns, pool.kubernetes


def _inherit(pool: PoolSpec, model: ModelSpec) -> PoolSpec:
    return replace(
        pool,
        source=pool.source or model.source,
        revision=pool.revision or (None if pool.source else model.revision),
        chat_template=pool.chat_template or model.chat_template,
    )
