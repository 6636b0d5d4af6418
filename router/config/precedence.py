"""Fills in `RouterSettings`. The order is: flag, variable, fleet file, default."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from worker.net.http import normalize_url
from worker.net.secrets import check_secret
from worker.protocol.errors import SetupError

from .access import Proof, TenantSpec, have_keys
from .declaration import Field, Setting
from .fleet_file import FleetFile
from .own_settings import setting_digests
from .policy_names import DEFAULT_POLICY
from .router_settings import SETTINGS, RouterSettings
from .session_sources import DEFAULT_SOURCES
from .setting_flags import argument_name

S = TypeVar("S", bound=Struct)

OBSERVED_POLICY = "least_load"  # what --observe routes by, without --policy


def combine(flags: Mapping[str, Any], file: FleetFile | None, defaults: RouterSettings) -> RouterSettings:
    """`flags` has what flags or variables gave, by names such as `no_warming`. Raises SetupError."""
    settings = replace(defaults)
    for attribute, field in SETTINGS.items():
        value = _from_flags(field, flags)
        if value is None and file and field.setting.key:
            value = file.value_at(field.setting.key)
        if value is not None:
            settings = _with_value(settings, attribute, value)
    if file:
        settings.models = file.models
        settings.digests = setting_digests(file)
    settings.worker_urls = worker_urls(settings.worker_urls)
    _resolve_roles(settings)
    settings.redis_url = settings.redis_url or None
    _resolve_policy(settings, flags.get("policy"))
    _resolve_sessions(settings)
    _resolve_access(settings, file)
    _check_limits(settings)
    return settings


def worker_urls(entries: Iterable[str]) -> list[str]:
    """An entry may hold several, with commas between them. Raises SetupError."""
    return [normalize_url(url) for entry in entries for url in entry.split(",") if url]


def _from_flags(field: Field, flags: Mapping[str, Any]) -> Any:
    """None if no flag or variable gave it."""
    setting = field.setting
    value = flags.get(argument_name(setting.flag)) if setting.flag else None
    off = flags.get(argument_name(setting.off_flag)) if setting.off_flag else None
    if off is not None:
        return _with_off_flag(setting, value, off)
    if isinstance(value, list) and isinstance(field.default, tuple):
        return tuple(value)
    return value


def _with_off_flag(setting: Setting, on: bool | None, off: bool) -> bool | None:
    if on and off:
        raise SetupError(
            f"{setting.flag} and {setting.off_flag} contradict each other: leave out one, or unset its variable"
        )
    if off:
        return False
    # A variable such as WARMROUTE_NO_WARMING=false turns a setting on, unless there is a flag for that.
    return on if setting.flag else True


def _with_value(struct: S, attribute: str, value: object) -> S:
    """`attribute` may be in a group, as `queue.size` is."""
    name, _, rest = attribute.partition(".")
    if rest:
        value = _with_value(getattr(struct, name), rest, value)
    return replace(struct, **{name: value})


def _resolve_policy(settings: RouterSettings, from_flag: str | None) -> None:
    if settings.observe and from_flag == DEFAULT_POLICY:
        raise SetupError(f"--observe compares another policy with {DEFAULT_POLICY}: change --policy, or leave it out")
    settings.fixed_policy = bool(from_flag or settings.observe)
    if not from_flag:
        settings.policy = OBSERVED_POLICY if settings.observe else DEFAULT_POLICY


def _resolve_roles(settings: RouterSettings) -> None:
    settings.prefill_urls = prefill = worker_urls(settings.prefill_urls)
    settings.decode_urls = decode = worker_urls(settings.decode_urls)
    if settings.models and (prefill or decode or settings.kv_transfer or settings.split != "auto"):
        flags = "--prefill-urls, --decode-urls, --kv-transfer and --split"
        raise SetupError(f"a fleet file gives its own pools their roles: leave out {flags}, or --config")
    if not prefill and (decode or settings.kv_transfer or settings.split == "always"):
        raise SetupError("--decode-urls, --kv-transfer and --split always need --prefill-urls")
    if prefill and (not decode or settings.worker_urls):
        raise SetupError("--prefill-urls needs --decode-urls, in place of --worker-urls")
    if twice := set(prefill).intersection(decode):
        raise SetupError(f"{min(twice)} is in both --prefill-urls and --decode-urls, and a worker has one role")


def _resolve_sessions(settings: RouterSettings) -> None:
    if settings.sessions_enabled:
        settings.session_sources = settings.session_sources or DEFAULT_SOURCES
        return
    if settings.session_cookie:
        raise SetupError("sessions are off, so no session cookie can be given out: leave out one of the two settings")
    settings.session_sources = ()


def _check_limits(settings: RouterSettings) -> None:
    if settings.tokenizer == "engine" and settings.tokenize_budget_s == 0:
        raise SetupError("--tokenizer engine asks each engine's /tokenize, which --tokenize-budget-s 0 forbids")
    if settings.limits.max_held_bytes < settings.limits.max_body_bytes:
        raise SetupError("--max-held-bytes is below --max-body-bytes, so the largest body could never be held")


def _resolve_access(settings: RouterSettings, file: FleetFile | None) -> None:
    access = settings.access
    file_proof = _file_proof(file, access.header) if file else Proof.NONE
    settings.access = replace(access, tenants=_with_keys(access.tenants, settings.api_keys), file_proof=file_proof)


def _file_proof(file: FleetFile, header: str | None) -> Proof:
    """An empty list of tenants lets nobody in, unless a gateway names them in `header` or the file says `open`."""
    section = file.access
    if have_keys(section.tenants or ()):
        return Proof.KEY
    if section.tenant_header or (section.tenants == () and header):
        return Proof.HEADER
    if section.tenants is None or section.open:
        return Proof.NONE
    return Proof.KEY


def _with_keys(listed: tuple[TenantSpec, ...], api_keys: Iterable[str]) -> tuple[TenantSpec, ...]:
    """The file's tenants, with the entries of --api-keys added."""
    tenants = {tenant.name: tenant for tenant in listed}
    for entry in api_keys:
        name, key = _tenant_and_key(entry)
        others = (tenant for tenant in tenants.values() if tenant.name != name)
        if any(key in (*other.api_keys, *other.pinning_keys) for other in others):
            raise SetupError(f"a key of the tenant {name!r} in --api-keys is also another tenant's")
        tenant = tenants.get(name) or TenantSpec(name=name)
        tenants[name] = replace(tenant, api_keys=(*tenant.api_keys, key))
    return tuple(tenants.values())


def _tenant_and_key(entry: str) -> tuple[str, str]:
    name, colon, key = entry.partition(":")
    try:
        key = check_secret(key if colon else entry)
    except SetupError as error:
        raise SetupError(f"each of --api-keys must be KEY or TENANT:KEY, and one key {error}") from None
    if not colon:
        return _tenant_of_bare_key(key), key
    if not name:
        raise SetupError("each of --api-keys must be KEY or TENANT:KEY, and one tenant's name is empty")
    return name, key


@functools.cache
def _tenant_of_bare_key(key: str) -> str:
    """The same on every router and in any order of the keys. The hash is a slow one, since the name is shown."""
    return "key-" + hashlib.pbkdf2_hmac("sha256", key.encode(), b"warmroute tenant", 10_000, 6).hex()
