"""The output of `warmroute plan`: what applying a fleet file would change, in words."""

from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import asdict

from worker.protocol.pins import NamedPin

from ..config.declaration import Section
from ..config.schema import AdapterSpec, ModelSpec, PoolSpec
from ..fleet.transitions import continues, pools_of, transitions
from ..replication.revisions import Models


def describe_changes(old: Models, new: Models, *, with_steps: bool = True) -> list[str]:
    """The models that would be dropped come first. Without `with_steps`, traffic moves in one."""
    before = {model.name: model for model in old}
    lines = [f"{name}: stop serving it" for name in dropped_models(old, new)]
    for model in new:
        if earlier := before.get(model.name):
            label = f"{model.name}: " if model.name else ""
            lines += [label + line for line in _model_changes(earlier, model, with_steps)]
        else:
            lines.append(f"{model.name}: add it, on {', '.join(_pool_words(pool) for pool in model.pools)}")
    return lines


def dropped_models(old: Models, new: Models) -> list[str]:
    kept = {model.name for model in new}
    return [model.name for model in old if model.name not in kept]


def _model_changes(old: ModelSpec, new: ModelSpec, with_steps: bool) -> list[str]:
    lines = _setting_changes(old, new, "pools", "pins", "adapters", "source", "revision", "chat_template")
    lines += _pool_changes(old, new)
    lines += _named_changes("pin", old.pins, new.pins)
    lines += _named_changes("adapter", old.adapters, new.adapters)
    if with_steps and any(transition.role != "kept" for transition in transitions(old, new)):
        steps = ", ".join(f"{step:g}%" for step in new.rollout.steps)
        lines.append(f"move the traffic in steps of {steps}, each for {new.rollout.step_s:g} s or more")
    return lines


def _pool_changes(old: ModelSpec, new: ModelSpec) -> list[str]:
    lines = []
    for transition in transitions(old, new):
        pool = transition.pool
        earlier = next((each for each in pools_of(old) if continues(each, pool)), None)
        if pool not in pools_of(new):
            lines.append(f"remove {_pool_words(pool)}, which has {transition.before:.0%} of the traffic")
        elif earlier is None:
            lines.append(f"add {_pool_words(pool)}, for {transition.after:.0%} of the traffic")
            lines += _tokenizer_changes(pools_of(old), pool)
        else:
            lines += [f"pool {pool.name}: {line}" for line in _setting_changes(earlier, pool, "weight")]
            if transition.role != "kept":
                lines.append(f"pool {pool.name}: from {transition.before:.0%} to {transition.after:.0%} of the traffic")
    return lines


def _tokenizer_changes(old_pools: Collection[PoolSpec], added: PoolSpec) -> Iterator[str]:
    """Where a new pool's model files are like no old pool's."""
    for name in ("source", "revision", "chat_template"):
        before, after = [getattr(pool, name) for pool in old_pools], getattr(added, name)
        if before and after not in before:
            yield f"pool {added.name}: {name}: {_shown(before[0])} -> {_shown(after)}"


def _named_changes(
    kind: str, old: Sequence[NamedPin | AdapterSpec], new: Sequence[NamedPin | AdapterSpec]
) -> list[str]:
    before = {each.name: each for each in old}
    after = {each.name: each for each in new}
    lines = []
    for name in before | after:
        if name not in before:
            lines.append(f"add {kind} {name}")
        elif name not in after:
            lines.append(f"remove {kind} {name}")
        elif before[name] != after[name]:
            lines.append(f"change {kind} {name}")
    return lines


def _setting_changes(old: Section, new: Section, *ignored: str) -> list[str]:
    lines = []
    for (name, before), after in zip(asdict(old).items(), asdict(new).values(), strict=True):
        if before == after or name in ignored:
            continue
        if isinstance(before, Section) and isinstance(after, Section):
            lines += [f"{name}.{line}" for line in _setting_changes(before, after)]
        else:
            lines.append(f"{name}: {_shown(before)} -> {_shown(after)}")
    return lines


def _shown(value: object) -> str:
    if value is None:
        return "unset"
    text = f"[{', '.join(map(str, value))}]" if isinstance(value, tuple) else str(value)
    return text if len(text) <= 200 else text[:200] + "..."


def _pool_words(pool: PoolSpec) -> str:
    if pool.urls is not None:
        return f"pool {pool.name} {_shown(pool.urls)}"
    if pool.local:
        return f"pool {pool.name} ({pool.local.workers} local)"
    if pool.dns:
        return f"pool {pool.name} ({pool.dns.name})"
    if pool.kubernetes:
        kind = "service" if pool.kubernetes.service else "InferencePool"
        return f"pool {pool.name} ({kind} {pool.kubernetes.service or pool.kubernetes.inference_pool})"
    return f"pool {pool.name} (leases)"
