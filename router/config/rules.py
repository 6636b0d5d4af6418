"""The checks that concern several fields. Each passes over a value that is already reported as wrong."""

import re
from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import TypeVar

from worker.net.secrets import check_secret
from worker.protocol.errors import SetupError

from .policy_loading import installed_names
from .policy_names import CLASS_PATH, OUR_POLICIES, POLICY_NAME
from .problems import Spot, nearest
from .schema import AccessSection, FleetFile, ModelSpec, PoolSpec
from .session_sources import DEFAULT_SOURCES, cookie_to_set
from .worker_args import check_worker_args

T = TypeVar("T")

WAYS = ("urls", "leases", "dns", "kubernetes", "local")


def ways_of(pool: PoolSpec) -> list[str]:
    return [way for way in WAYS if getattr(pool, way) is not None]


def check_settings(file: FleetFile, spot: Spot) -> None:
    if file.listen.port and file.listen.port == file.listen.admin_port:
        spot.at("listen").at("admin_port").report("must differ from `port`")
    if file.fleet and not re.fullmatch(r"[\w.-]+", file.fleet, re.ASCII):
        spot.at("fleet").report("must be letters, digits, _, . and -")
    _check_filled(file, "fleet", spot)
    for name in ("admin_token", "tls_cert_file"):
        _check_filled(file.listen, name, spot.at("listen"))
    check_tokens(file.listen, ("admin_token",), spot.at("listen"))
    check_tokens(file.workers, ("api_key", "admin_token"), spot.at("workers"))
    if "access" in spot.children and not (spot.at("access").children or spot.at("access").broken):
        spot.at("access").report("is empty; list the tenants, or write `open: true` to let everyone in")
    check_access(file.access, spot.at("access"))
    sessions = spot.at("sessions")
    if file.sessions.sources == () and not sessions.broken:
        sessions.at("sources").report("needs at least one source; leave it out for the defaults")
    elif file.sessions.cookie and not sessions.broken:
        try:
            cookie_to_set(file.sessions.sources or DEFAULT_SOURCES)
        except SetupError as error:
            sessions.at("cookie").report(str(error))
    _check_policies(file, spot)
    for model, model_spot in _each(file.models, spot.at("models")):
        for pool, pool_spot in _each(model.pools, model_spot.at("pools")):
            if pool.leases is not None and file.redis.url is None:
                pool_spot.at("leases").warn("leases need Redis: set redis.url, or give the router --redis-url")


def _check_policies(file: FleetFile, spot: Spot) -> None:
    """No code is imported."""
    for name, path in file.policies.items():
        at = spot.at("policies").at(name)
        if name in OUR_POLICIES or not POLICY_NAME.fullmatch(name):
            at.report("needs another name: of letters, digits, _, . and -, and not one of warmroute's own")
        elif not CLASS_PATH.fullmatch(path):
            at.report("must be MODULE:CLASS, like my_policies:Cheapest")
    for model, model_spot in _each(file.models, spot.at("models")):
        at = model_spot.at("policy")
        if model.policy in (None, *OUR_POLICIES, *file.policies) or at.broken or model.policy in installed_names():
            continue
        known = [*OUR_POLICIES, *file.policies, *installed_names()]
        near = None if at.hidden else nearest(str(model.policy), known)
        hint = f"; did you mean {near!r}?" if near else ""
        at.report(f"must be one of {', '.join(known)}, not {at.show(model.policy)}{hint}")


def check_access(access: AccessSection, spot: Spot) -> None:
    for name in ("tenants", "tenant_header"):
        _check_filled(access, name, spot)
    tenants = _each(access.tenants or (), spot.at("tenants"))
    has_keys = any(tenant.api_keys or tenant.pinning_keys for tenant, _ in tenants)
    if access.open and has_keys:
        spot.at("open").report("cannot be true while a tenant has a key")
    _check_unique([(tenant.name, at.at("name")) for tenant, at in tenants], "this name is already used by {}")
    keys: list[tuple[Hashable, Spot]] = []
    for tenant, at in tenants:
        keys += _each(tenant.api_keys, at.at("api_keys")) + _each(tenant.pinning_keys, at.at("pinning_keys"))
        if not (tenant.api_keys or tenant.pinning_keys or access.tenant_header or at.broken):
            at.report("has no key and there is no `tenant_header`, so nobody could be this tenant")
        if tenant.gateway and not access.tenant_header:
            at.at("gateway").report("needs access.tenant_header")
        needs_key = tenant.gateway or not at.children.keys().isdisjoint(("api_keys", "pinning_keys"))
        if needs_key and not (has_keys or access.open or at.broken):
            at.report("its keys are empty, so anyone could name any tenant in the header")
    for key, at in keys:
        _check_secret(str(key), at)
    _check_unique(keys, "this key is already given as {}")


def check_tokens(section: object, names: tuple[str, ...], spot: Spot) -> None:
    for name in names:
        _check_secret(getattr(section, name), spot.at(name))


def _check_filled(section: object, name: str, spot: Spot) -> None:
    """An empty variable, or a file that was cut short, must not pass for a choice to do without this setting."""
    if name in spot.children and getattr(section, name) is None and not spot.at(name).broken:
        spot.at(name).report("is empty; give it a value, or leave the key out")


def _check_secret(value: str | None, spot: Spot) -> None:
    if value is not None and not spot.broken:
        try:
            check_secret(value)
        except SetupError as error:
            spot.report(str(error))


def check_models(models: tuple[ModelSpec, ...], spot: Spot) -> None:
    if not models and not spot.broken:
        spot.report("needs at least one model")
    names: list[tuple[Hashable, Spot]] = []
    urls: list[tuple[Hashable, Spot]] = []
    pins: list[tuple[Hashable, Spot]] = []
    for model, model_spot in _each(models, spot):
        _check_model(model, model_spot)
        names += [(model.name, model_spot.at("name")), *_each(model.aliases, model_spot.at("aliases"))]
        pins += [(pin.name, pin_spot) for pin, pin_spot in _each(model.pins, model_spot.at("pins"))]
        for pool, pool_spot in _each(model.pools, model_spot.at("pools")):
            urls += _each(pool.urls or (), pool_spot.at("urls"))
    _check_unique(names, "this name is already used by {}")
    _check_unique(urls, "this worker is already listed as {}")
    _check_unique(pins, "this pin's name is already used by {}; a pin's name holds for the whole fleet")


def _check_model(model: ModelSpec, spot: Spot) -> None:
    pools = _each(model.pools, spot.at("pools"))
    if not pools and not spot.at("pools").broken:
        spot.at("pools").report("needs at least one pool")
    if pools and not any(pool.weight for pool in model.pools):
        spot.at("pools").report("every pool has weight 0, so none would get traffic")
    for pool, pool_spot in pools:
        _check_pool(pool, pool_spot, model.source is not None or spot.at("source").broken)
    _check_unique([(pool.name, at.at("name")) for pool, at in pools], "each pool needs its own name; {} has this one")
    for way in ("leases", "dns", "kubernetes"):
        sources = [(getattr(pool, way), at.at(way)) for pool, at in pools if getattr(pool, way) is not None]
        _check_unique(sources, "this finds the same workers as {}")
    steps, steps_spot = model.rollout.steps, spot.at("rollout").at("steps")
    if not steps_spot.broken and (steps[-1:] != (100,) or any(a >= b for a, b in pairwise(steps))):
        steps_spot.report("must be percentages that rise and end at 100, like [10, 50, 100]")
    for pin, pin_spot in _each(model.pins, spot.at("pins")):
        if pin.model not in (None, model.name, *model.aliases) and not spot.at("name").broken:
            pin_spot.report("its `model` is not the one that it is listed under; leave `model` out")


def _check_pool(pool: PoolSpec, spot: Spot, model_has_source: bool) -> None:
    ways = ways_of(pool)
    if len(ways) > 1:
        spot.report(f"has {' and '.join(ways)}, but a pool finds its workers in one way; make it several pools")
    elif not ways and not any(spot.at(way).broken for way in WAYS):
        spot.report(f"needs a way to find its workers: one of {', '.join(WAYS)}")
    if pool.urls == () and not spot.at("urls").broken:
        spot.at("urls").report("needs at least one URL")
    if pool.local is not None:
        if not (pool.source or model_has_source or spot.at("source").broken):
            spot.at("local").report("needs a `source`, on the pool or its model, for the workers to load")
        if not spot.at("local").at("args").broken and pool.local.args:
            check_worker_args(pool.local.args, spot.at("local").at("args"))


def _each(values: Iterable[T], spot: Spot) -> list[tuple[T, Spot]]:
    return [(value, spot.at(index)) for index, value in enumerate(values)]


def _check_unique(values: Iterable[tuple[Hashable, Spot]], message: str) -> None:
    seen: dict[Hashable, Spot] = {}
    for value, spot in values:
        if not spot.broken and (first := seen.setdefault(value, spot)) is not spot:
            spot.report(message.format(first.label + (f" (line {first.line})" if first.line else "")))
