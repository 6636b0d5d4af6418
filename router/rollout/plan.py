"""What applying a file would change, in words."""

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
        added = [f"add it, on {', '.join(_pool_words(pool) for pool in model.pools)}"]
        lines += [f"{model.name}: {line}" for line in (_model_changes(earlier, model) if earlier else added)]
    return lines + [f"{name}: stop serving it" for name in before]


def _model_changes(old: ModelSpec, new: ModelSpec) -> list[str]:
    lines = _setting_changes(old, new, "pools", "pins", "source", "revision", "chat_template")
    moves, kept = transitions(old, new), pools_of(new)
    for transition in moves:
        earlier = next((pool for pool in pools_of(old) if continues(pool, transition.pool)), None)
        if transition.pool not in kept:
            lines.append(f"remove {_pool_words(transition.pool)}, which has {transition.before:.0%} of the traffic")
        elif earlier is None:
            lines.append(f"add {_pool_words(transition.pool)}, for {transition.after:.0%} of the traffic")
        else:
            lines += [
                f"pool {transition.pool.name}: {line}" for line in _setting_changes(earlier, transition.pool, "weight")
            ]
            if transition.role != "kept":
                lines.append(
                    f"pool {transition.pool.name}: from {transition.before:.0%} to "
                    f"{transition.after:.0%} of the traffic"
                )
    old_pins, new_pins = ({pin.name: pin for pin in model.pins} for model in (old, new))
    for name in old_pins | new_pins:
        if old_pins.get(name) != new_pins.get(name):
            lines.append(f"{'add' if name not in old_pins else 'change' if name in new_pins else 'remove'} pin {name}")
    if any(transition.role != "kept" for transition in moves):
        steps = ", ".join(f"{step:g}%" for step in new.rollout.steps)
        lines.append(f"move the traffic in steps of {steps}, each for {new.rollout.step_s:g} s or more")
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
    text = f"[{', '.join(map(str, value))}]" if isinstance(value, tuple) else "unset" if value is None else str(value)
    return text if len(text) <= 200 else text[:200] + "..."


def _pool_words(pool: PoolSpec) -> str:
    if pool.urls is not None:
        return f"pool {pool.name} {_shown(pool.urls)}"
    if pool.local:
        return f"pool {pool.name} ({pool.local.workers} local)"
    found_by = pool.dns.name if pool.dns else f"service {pool.kubernetes.service}" if pool.kubernetes else "leases"
    return f"pool {pool.name} ({found_by})"
