"""The fleet file, version 1, as typed data. Revisions in Redis hold its `models` in the same shape."""

from enum import IntEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from worker.protocol.pins import NamedPin

FILE_VERSION = 1

Name = Annotated[str, Meta(min_length=1, max_length=200)]
Port = Annotated[int, Meta(ge=1, le=65535)]
ListenPort = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Timeout = Annotated[float, Meta(gt=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=1 << 40)]
Scheme = Literal["http", "https"]
TokenizerMode = Literal["auto", "local", "engine"]


class Proof(IntEnum):
    """What a client must show to use the inference port."""

    NONE = 0
    HEADER = 1  # its tenant's name, from a trusted gateway
    KEY = 2


class Section(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass


class LeaseSource(Section, frozen=True):
    id_prefix: str = ""  # only workers whose id starts so


class DnsSource(Section, frozen=True):
    name: Name
    port: Port
    scheme: Scheme = "http"
    interval_s: Annotated[float, Meta(ge=0.1, le=3600)] = 5.0


class KubernetesSource(Section, frozen=True):
    service: Name
    namespace: Name | None = None  # the router's own
    port: Port | Name | None = None  # the slices' only port
    scheme: Scheme = "http"
    api_url: str | None = None  # these three default to those of the router's pod
    token_file: str | None = None
    ca_file: str | None = None


class LocalSource(Section, frozen=True):
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    args: tuple[str, ...] = ()  # further flags of `warmroute worker`


class PoolSpec(Section, frozen=True):
    name: Name = "default"
    weight: Annotated[float, Meta(ge=0, le=1e6)] = 100
    urls: tuple[str, ...] | None = None
    leases: LeaseSource | None = None
    dns: DnsSource | None = None
    kubernetes: KubernetesSource | None = None
    local: LocalSource | None = None
    size: Count | None = None  # the workers that its whole share needs; by default, all that are found
    feed_port: Port | None = None
    source: str | None = None  # these three default to the model's
    revision: str | None = None
    chat_template: str | None = None


class Gates(Section, frozen=True):
    max_error_rate: Share = 0.02
    max_ttft_ratio: Annotated[float, Meta(ge=1, le=1e6)] = 1.5
    max_hit_rate_drop: Share = 0.2
    min_samples: Annotated[int, Meta(ge=0, le=1 << 30)] = 20


class RolloutSpec(Section, frozen=True):
    steps: tuple[Annotated[float, Meta(gt=0, le=100)], ...] = (10, 50, 100)
    step_s: Seconds = 60.0
    pause_s: Seconds = 60.0  # a conversation that has been silent this long counts as new
    ready_timeout_s: Seconds = 900.0
    gates: Gates = Gates()


class ModelSpec(Section, frozen=True, kw_only=True):
    name: Name
    aliases: tuple[Name, ...] = ()
    source: str | None = None
    revision: str | None = None
    chat_template: str | None = None
    tokenizer: TokenizerMode | None = None
    policy: str | None = None
    pools: tuple[PoolSpec, ...]
    pins: tuple[NamedPin, ...] = ()
    rollout: RolloutSpec = RolloutSpec()


# In the sections below, None leaves a setting to its flag's default.


class RedisSection(Section, frozen=True):
    url: str | None = None


class ListenSection(Section, frozen=True):
    host: str | None = None
    port: ListenPort | None = None
    admin_port: ListenPort | None = None
    admin_token: str | None = None
    tls_cert_file: str | None = None
    tls_key_file: str | None = None


class WorkersSection(Section, frozen=True):
    api_key: str | None = None
    admin_token: str | None = None
    stream_usage: bool | None = None
    warming: bool | None = None
    resume_streams: bool | None = None
    ca_file: str | None = None


class TenantSpec(Section, frozen=True):
    name: Name
    api_keys: tuple[str, ...] = ()
    pinning_keys: tuple[str, ...] = ()
    gateway: bool = False  # whether it names other tenants, in the header
    requests_per_s: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    burst: Count | None = None
    max_concurrent: Count | None = None


class AccessSection(Section, frozen=True):
    tenants: tuple[TenantSpec, ...] | None = None
    tenant_header: str | None = None
    isolate_tenants: bool | None = None
    open: bool | None = None

    @property
    def proof(self) -> Proof:
        """An empty list of tenants lets nobody in, unless a gateway names them or `open` says otherwise."""
        if any(tenant.api_keys or tenant.pinning_keys for tenant in self.tenants or ()):
            return Proof.KEY
        if self.tenant_header:
            return Proof.HEADER
        return Proof.NONE if self.tenants is None or self.open else Proof.KEY


class SessionsSection(Section, frozen=True):
    enabled: bool | None = None
    sources: tuple[str, ...] | None = None
    idle_s: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    limit: Count | None = None
    strict: bool | None = None
    cookie: bool | None = None


class LimitsSection(Section, frozen=True):
    queue_size: Annotated[int, Meta(ge=0, le=1 << 30)] | None = None
    queue_timeout_s: Seconds | None = None
    drain_s: Seconds | None = None  # after SIGTERM, for running requests to finish
    shutdown_delay_s: Seconds | None = None  # before that: unready, and still taking requests
    max_body_bytes: Count | None = None
    max_held_bytes: Count | None = None
    max_requests: Count | None = None
    client_timeout_s: Timeout | None = None
    connect_timeout_s: Timeout | None = None
    first_token_timeout_s: Timeout | None = None
    reply_timeout_s: Timeout | None = None
    stall_timeout_s: Timeout | None = None


class FleetFile(Section, frozen=True, kw_only=True):
    version: int
    fleet: Annotated[str, Meta(min_length=1, max_length=64)] | None = None
    redis: RedisSection = RedisSection()
    listen: ListenSection = ListenSection()
    workers: WorkersSection = WorkersSection()
    access: AccessSection = AccessSection()
    sessions: SessionsSection = SessionsSection()
    limits: LimitsSection = LimitsSection()
    policies: dict[str, str] = {}
    models: tuple[ModelSpec, ...]
