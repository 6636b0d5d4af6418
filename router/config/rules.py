"""The checks that concern several fields. Each passes over a value that is already reported as wrong."""

from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import Any, TypeVar

from worker.protocol.errors import SetupError

from .access import have_keys
from .declaration import fields_of
from .fleet_file import FleetFile
from .own_settings import ACCESS
from .policy_loading import installed_names
from .policy_names import CLASS_PATH, OUR_POLICIES, POLICY_NAME
from .problems import Location
from .router_settings import FILE_SECTIONS
from .schema import KubernetesSource, ModelSpec, PoolSpec
from .session_sources import DEFAULT_SOURCES, cookie_to_set
from .worker_args import check_worker_args

T = TypeVar("T")

DISCOVERY_METHODS = ("urls", "leases", "dns", "kubernetes", "local")


def discovery_methods(pool: PoolSpec) -> list[str]:
    """A valid pool has exactly one."""
    return [method for method in DISCOVERY_METHODS if getattr(pool, method) is not None]


def check_settings(file: FleetFile, where: Location) -> None:
    if file.listen.port and file.listen.port == file.listen.admin_port:
        where.at("listen").at("admin_port").report("must differ from `port`")
    _check_guards(file, where)
    for name in FILE_SECTIONS:
        if name != ACCESS:
            _check_guards(getattr(file, name), where.at(name))
    access_at = where.at(ACCESS)
    if ACCESS in where.children and not (access_at.children or access_at.invalid):
        access_at.report("is empty; list the tenants, or write `open: true` to let everyone in")
    check_access(file.access, access_at)
    _warn_of_unknown_models(file, access_at.at("tenants"))
    _check_sessions(file.sessions, where.at("sessions"))
    _check_policies(file, where)
    if file.redis.url is None:
        _warn_of_leases(file.models, where.at("models"))


def _check_guards(section: Any, where: Location) -> None:
    """An empty variable, or a file that was cut short, must not pass for a choice to do without a guard."""
    for name, field in fields_of(section.__class__).items():
        is_empty = name in where.children and getattr(section, name) is None
        if field.setting.guard and is_empty and not where.at(name).invalid:
            where.at(name).report("is empty; give it a value, or leave the key out")


def _check_sessions(sessions: Any, where: Location) -> None:
    if where.invalid:
        return
    if sessions.sources == ():
        where.at("sources").report("needs at least one source; leave it out for the defaults")
    elif sessions.cookie:
        try:
            cookie_to_set(sessions.sources or DEFAULT_SOURCES)
        except SetupError as error:
            where.at("cookie").report(str(error))


def _warn_of_leases(models: tuple[ModelSpec, ...], where: Location) -> None:
    for model, model_at in _each(models, where):
        for pool, pool_at in _each(model.pools, model_at.at("pools")):
            if pool.leases is not None:
                pool_at.at("leases").warn("leases need Redis: set redis.url, or give the router --redis-url")


def _warn_of_unknown_models(file: FleetFile, where: Location) -> None:
    """No error, since `apply` may add a model, and an adapter may be loaded by hand."""
    known = [
        name for model in file.models for name in (model.name, *model.aliases, *(each.name for each in model.adapters))
    ]
    for tenant, tenant_at in _each(file.access.tenants or (), where):
        for name, name_at in _each(tenant.models or (), tenant_at.at("models")):
            if name not in known and not name_at.invalid:
                name_at.warn(f"no model, alias or adapter in this file has this name{name_at.suggestion(name, known)}")


def _check_policies(file: FleetFile, where: Location) -> None:
    """No code is imported."""
    declared = file.policies or {}
    for name, path in declared.items():
        name_at = where.at("policies").at(name)
        if name in OUR_POLICIES or not POLICY_NAME.fullmatch(name):
            name_at.report("needs another name: of letters, digits, _, . and -, and not one of warmroute's own")
        elif not CLASS_PATH.fullmatch(path):
            name_at.report("must be MODULE:CLASS, like my_policies:Cheapest")
    for model, model_at in _each(file.models, where.at("models")):
        policy_at = model_at.at("policy")
        if model.policy is None or model.policy in (*OUR_POLICIES, *declared) or policy_at.invalid:
            continue
        known = [*sorted(OUR_POLICIES), *declared, *installed_names()]
        if model.policy not in known:
            hint = policy_at.suggestion(model.policy, known)
            policy_at.report(f"must be one of {', '.join(known)}, not {policy_at.show(model.policy)}{hint}")


def check_access(access: Any, where: Location) -> None:
    """`access` is the file's section of that name."""
    _check_guards(access, where)
    tenants = _each(access.tenants or (), where.at("tenants"))
    has_keys = have_keys(access.tenants or ())
    if access.open and has_keys:
        where.at("open").report("cannot be true while a tenant has a key")
    names = [(tenant.name, tenant_at.at("name")) for tenant, tenant_at in tenants]
    _check_unique(names, "this name is already used by {}")
    keys: list[tuple[Hashable, Location]] = []
    for tenant, tenant_at in tenants:
        keys += _each(tenant.api_keys, tenant_at.at("api_keys"))
        keys += _each(tenant.pinning_keys, tenant_at.at("pinning_keys"))
        if not (tenant.api_keys or tenant.pinning_keys or access.tenant_header or tenant_at.invalid):
            tenant_at.report("has no key and there is no `tenant_header`, so nobody could be this tenant")
        if "models" in tenant_at.children and tenant.models is None and not tenant_at.at("models").invalid:
            tenant_at.at("models").report("is empty; list the models, write [] for none, or leave the key out for all")
        if tenant.gateway and not access.tenant_header:
            tenant_at.at("gateway").report("needs access.tenant_header")
        needs_key = tenant.gateway or "api_keys" in tenant_at.children or "pinning_keys" in tenant_at.children
        if needs_key and not (has_keys or access.open or tenant_at.invalid):
            tenant_at.report("its keys are empty, so anyone could name any tenant in the header")
    _check_unique(keys, "this key is already given as {}")


def check_models(models: tuple[ModelSpec, ...], where: Location) -> None:
    if not models and not where.invalid:
        where.report("needs at least one model")
    names: list[tuple[Hashable, Location]] = []
    urls: list[tuple[Hashable, Location]] = []
    pins: list[tuple[Hashable, Location]] = []
    for model, model_at in _each(models, where):
        _check_model(model, model_at)
        names += [(model.name, model_at.at("name")), *_each(model.aliases, model_at.at("aliases"))]
        names += [(adapter.name, at.at("name")) for adapter, at in _each(model.adapters, model_at.at("adapters"))]
        pins += [(pin.name, pin_at) for pin, pin_at in _each(model.pins, model_at.at("pins"))]
        for pool, pool_at in _each(model.pools, model_at.at("pools")):
            urls += _each(pool.urls or (), pool_at.at("urls"))
    _check_unique(names, "this name is already used by {}")
    _check_unique(urls, "this worker is already listed as {}")
    _check_unique(pins, "this pin's name is already used by {}; a pin's name holds for the whole fleet")


def _check_model(model: ModelSpec, where: Location) -> None:
    pools = _each(model.pools, where.at("pools"))
    if not pools and not where.at("pools").invalid:
        where.at("pools").report("needs at least one pool")
    if pools and not any(pool.weight for pool in model.pools):
        where.at("pools").report("every pool has weight 0, so none would get traffic")
    if pools and not any(pool_at.at("role").invalid for _, pool_at in pools):
        _check_roles(model, where)
    for pool, pool_at in pools:
        _check_pool(pool, pool_at, model.source is not None or where.at("source").invalid)
    names = [(pool.name, pool_at.at("name")) for pool, pool_at in pools]
    _check_unique(names, "each pool needs its own name; {} has this one")
    for method in ("leases", "dns", "kubernetes"):
        sources = [(getattr(pool, method), pool_at.at(method)) for pool, pool_at in pools if getattr(pool, method)]
        _check_unique(sources, "this finds the same workers as {}")
    steps = model.rollout.steps
    steps_at = where.at("rollout").at("steps")
    if not steps_at.invalid and (steps[-1:] != (100,) or any(a >= b for a, b in pairwise(steps))):
        steps_at.report("must be percentages that rise and end at 100, like [10, 50, 100]")
    if model.adapters and any(pool.local for pool in model.pools):
        where.at("adapters").report("need vLLM or SGLang: `local` workers load none")
    for pin, pin_at in _each(model.pins, where.at("pins")):
        if pin.model not in (None, model.name, *model.aliases) and not where.at("name").invalid:
            pin_at.report("its `model` is not the one that it is listed under; leave `model` out")


def _check_roles(model: ModelSpec, where: Location) -> None:
    prefill = [pool for pool in model.pools if pool.role == "prefill"]
    others = [pool for pool in model.pools if pool.role != "prefill"]
    if not prefill:
        if any(pool.role == "decode" for pool in others):
            where.at("pools").report("a `decode` pool needs a `prefill` pool beside it")
        if model.split == "always":
            where.at("split").report("needs a pool with `role: prefill`")
    elif not others:
        where.at("pools").report("a `prefill` pool needs a `decode` pool beside it")
    elif any(pool.weight for pool in prefill) != any(pool.weight for pool in others):
        where.at("pools").report("all pools of one role have weight 0; to stop splitting, write `split: never`")


def _check_pool(pool: PoolSpec, where: Location, model_has_source: bool) -> None:
    methods = discovery_methods(pool)
    if len(methods) > 1:
        where.report(f"has {' and '.join(methods)}, but a pool finds its workers in one way; make it several pools")
    elif not methods and not any(where.at(method).invalid for method in DISCOVERY_METHODS):
        where.report(f"needs a way to find its workers: one of {', '.join(DISCOVERY_METHODS)}")
    if pool.urls == () and not where.at("urls").invalid:
        where.at("urls").report("needs at least one URL")
    if pool.kubernetes is not None:
        _check_kubernetes(pool.kubernetes, where.at("kubernetes"))
    if pool.local is not None:
        if not (pool.source or model_has_source or where.at("source").invalid):
            where.at("local").report("needs a `source`, on the pool or its model, for the workers to load")
        if not where.at("local").at("args").invalid and pool.local.args:
            check_worker_args(pool.local.args, where.at("local").at("args"))


def _check_kubernetes(source: KubernetesSource, where: Location) -> None:
    is_reported = where.invalid or where.at("service").invalid or where.at("inference_pool").invalid
    if source.service and source.inference_pool:
        where.report("has `service` and `inference_pool`; give one of them")
    elif source.inference_pool and source.port is not None:
        where.at("port").report("an InferencePool names its own ports; leave this out")
    elif not (source.service or source.inference_pool or is_reported):
        where.report("needs `service` or `inference_pool`")


def _each(values: Iterable[T], where: Location) -> list[tuple[T, Location]]:
    return [(value, where.at(index)) for index, value in enumerate(values)]


def _check_unique(values: Iterable[tuple[Hashable, Location]], message: str) -> None:
    seen: dict[Hashable, Location] = {}
    for value, where in values:
        if where.invalid:
            continue
        first = seen.setdefault(value, where)
        if first is not where:
            earlier = f"{first.label} (line {first.line})" if first.line else first.label
            where.report(message.format(earlier))
