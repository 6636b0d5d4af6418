"""The output of `warmroute plan`: what applying a fleet file would change, in words."""

from msgspec.structs import asdict

from ..config.declaration import Section
from ..config.schema import ModelSpec, PoolSpec
from ..fleet.transitions import continues, pools_of, transitions
from ..replication.revisions import Models


def changes(old: Models, new: Models) -> list[str]:
    before = {model.name: model for model in old}
    lines = []
    for model in new:
        earlier = before.pop(model.name, None)
        if earlier:
            lines += [f"{model.name}: {line}" for line in _model_changes(earlier, model)]
        else:
            lines.append(f"{model.name}: add it, on {', '.join(_pool_words(pool) for pool in model.pools)}")
    return lines + [f"{name}: stop serving it" for name in before]


def _model_changes(old: ModelSpec, new: ModelSpec) -> list[str]:
    lines = _setting_changes(old, new, "pools", "pins", "source", "revision", "chat_template")
    lines += _pool_changes(old, new)
    lines += _pin_changes(old, new)
    if any(transition.role != "kept" for transition in transitions(old, new)):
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
        else:
            lines += [f"pool {pool.name}: {line}" for line in _setting_changes(earlier, pool, "weight")]
            if transition.role != "kept":
                lines.append(f"pool {pool.name}: from {transition.before:.0%} to {transition.after:.0%} of the traffic")
    return lines


def _pin_changes(old: ModelSpec, new: ModelSpec) -> list[str]:
    old_pins = {pin.name: pin for pin in old.pins}
    new_pins = {pin.name: pin for pin in new.pins}
    lines = []
    for name in old_pins | new_pins:
        if name not in old_pins:
            lines.append(f"add pin {name}")
        elif name not in new_pins:
            lines.append(f"remove pin {name}")
        elif old_pins[name] != new_pins[name]:
            lines.append(f"change pin {name}")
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
        return f"pool {pool.name} (service {pool.kubernetes.service})"
    return f"pool {pool.name} (leases)"
