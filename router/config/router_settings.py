"""`RouterSettings`: what one router process is told by its flags, its variables and its own fleet file.

To add a setting, add a field with a `Setting` and run `make reference`.
"""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from .access import Access
from .declaration import Count, Field, Format, ListenPort, Port, Seconds, Setting, fields_of
from .limits import Limits, QueueLimits, SessionRules
from .policy_names import DEFAULT_POLICY, OUR_POLICIES
from .schema import ANY_MODEL, LeaseSource, ModelSpec, PoolSpec, SplitMode, TokenizerMode, TransferName, WorkerRole
from .session_sources import DEFAULT_SOURCES

# The fleet file's top-level keys for these settings, in order. A key such as "listen.port" is in one of the sections.
FILE_SECTIONS = {
    "redis": Setting("the Redis that the fleet shares. Short form: `redis: URL`", short_form=("url",)),
    "listen": Setting("where the router listens"),
    "workers": Setting("how the router treats every worker"),
    "access": Setting(
        "who may use the inference port: [keys and tenants](security.md#keys-and-tenants). By default it is open"
    ),
    "sessions": Setting("how conversations stay with their workers"),
    "limits": Setting("the queue, sizes, timeouts and stopping"),
}


class RouterSettings(Struct, kw_only=True):
    """One router's settings. precedence.py fills them in from the flags and the fleet file."""

    # Ports
    host: Annotated[
        str,
        Setting("the address to listen on", key="listen.host", flag="--host", needs_restart=True),
    ] = "127.0.0.1"
    port: Annotated[
        ListenPort,
        Setting(
            "the port for inference; 0 picks a free one",
            key="listen.port",
            flag="--port",
            metavar="PORT",
            needs_restart=True,
        ),
    ] = 30000
    admin_port: Annotated[
        ListenPort,
        Setting(
            "the port for metrics and admin routes",
            key="listen.admin_port",
            flag="--admin-port",
            metavar="PORT",
            needs_restart=True,
        ),
    ] = 29000
    admin_token: Annotated[
        str | None,
        Setting(
            "the [bearer token of the admin routes](security.md#the-admin-token); needed beyond loopback",
            format=Format.TOKEN,
            key="listen.admin_token",
            flag="--admin-token",
            metavar="TOKEN",
            guard=True,
        ),
    ] = None
    tls_cert: Annotated[
        str | None,
        Setting(
            "a PEM certificate chain, for [TLS](security.md#tls) on the inference port, and beyond loopback on a "
            "router's admin port",
            format=Format.FILE,
            key="listen.tls_cert_file",
            flag="--tls-cert",
            guard=True,
            needs_restart=True,
        ),
    ] = None
    tls_key: Annotated[
        str | None,
        Setting(
            "the certificate's private key, if that is not in the same file",
            format=Format.FILE,
            key="listen.tls_key_file",
            flag="--tls-key",
            needs_restart=True,
        ),
    ] = None
    cors_origins: Annotated[
        tuple[str, ...],
        Setting(
            "the origins whose pages may call the inference port [from a browser](security.md#browsers), or `*`",
            format=Format.ORIGIN,
            key="listen.cors_origins",
            flag="--cors-origins",
            metavar="ORIGIN",
        ),
    ] = ()
    extra_paths: Annotated[
        tuple[str, ...],
        Setting(
            "[further paths to forward](security.md#paths), such as `/v1/ocr` or `/v1/threads/*`",
            format=Format.ROUTE_PATH,
            key="listen.extra_paths",
            flag="--extra-paths",
            metavar="PATH",
        ),
    ] = ()
    picker_port: Annotated[
        ListenPort | None,
        Setting(
            "the port of [the endpoint picker](gateway.md#behind-envoy-istio-or-kgateway) for Envoy, which needs "
            "the extra `picker`",
            key="listen.picker_port",
            flag="--picker-port",
            metavar="PORT",
            needs_restart=True,
        ),
    ] = None
    picker_plaintext: Annotated[
        bool,
        Setting(
            "serve the picker without TLS", key="listen.picker_plaintext", flag="--picker-plaintext", needs_restart=True
        ),
    ] = False
    processes: Annotated[
        int,
        Meta(ge=1, le=256),
        Setting("how many processes serve the inference port", flag="--processes", router_only=True),
    ] = 1

    # The fleet
    fleet_file: Annotated[
        Path | None,
        Setting(
            "a [fleet file](rollouts.md#the-fleet-file); `up` takes this flag or the file as its argument, but not "
            "the variable",
            flag="--config",
            metavar="FILE",
            router_only=True,
        ),
    ] = None
    redis_url: Annotated[
        str | None,
        Setting(
            "the Redis that carries [feeds](api.md#the-feed), leases and shared state, such as `redis://127.0.0.1:6379/0`",
            format=Format.REDIS_URL,
            key="redis.url",
            flag="--redis-url",
            metavar="URL",
            needs_restart=True,
        ),
    ] = None
    fleet: Annotated[
        Annotated[str, Meta(min_length=1, max_length=64)] | None,
        Setting(
            "a name that [keeps this fleet apart](gateway.md#several-fleets-on-one-redis) from others on one Redis; "
            "its routers, workers and sidecars all need it",
            format=Format.FLEET_NAME,
            key="fleet",
            flag="--fleet",
            metavar="NAME",
            guard=True,
            needs_restart=True,
        ),
    ] = None
    state_dir: Annotated[
        Path | None,
        Setting(
            "where [revisions, pins and drains](failures.md#what-a-router-keeps) are kept",
            "under `$XDG_STATE_HOME/warmroute`",
            flag="--state-dir",
            metavar="DIR",
        ),
    ] = None  # a router in a program leaves it None, and keeps nothing
    worker_urls: Annotated[
        list[str],
        Setting(
            "the workers",
            "those with a lease in Redis",
            Format.SERVER_URL,
            flag="--worker-urls",
            metavar="URL",
            router_only=True,
        ),
    ] = []
    prefill_urls: Annotated[
        list[str],
        Setting(
            "the workers that only [compute prompts](moving-kv.md#split-prefill-and-decode)",
            format=Format.SERVER_URL,
            flag="--prefill-urls",
            metavar="URL",
            router_only=True,
        ),
    ] = []
    decode_urls: Annotated[
        list[str],
        Setting(
            "the workers that decode for those",
            format=Format.SERVER_URL,
            flag="--decode-urls",
            metavar="URL",
            router_only=True,
        ),
    ] = []
    kv_transfer: Annotated[
        TransferName | None,
        Setting("the protocol between the two", "their engine's", flag="--kv-transfer", router_only=True),
    ] = None
    split: Annotated[
        SplitMode,
        Setting(
            "[when a request is split](moving-kv.md#when-a-request-is-split); `auto` prices it",
            flag="--split",
            router_only=True,
        ),
    ] = "auto"
    feed_port: Annotated[
        Port | None,
        Setting(
            "the port of a [sidecar](engines.md) on each worker's host",
            "from the lease",
            flag="--feed-port",
            metavar="PORT",
            router_only=True,
        ),
    ] = None
    worker_max_concurrent: Annotated[
        Count | None,
        Setting(
            "the most requests on each worker, from all routers, for engines whose capacity is unknown. A pool's own "
            "`max_concurrent` comes first",
            flag="--worker-max-concurrent",
        ),
    ] = None

    # Prompts
    model: Annotated[
        str | None,
        Setting(
            "a hub name or a folder, for its tokenizer and chat template. A gated model needs `HF_TOKEN`",
            flag="--model",
            router_only=True,
        ),
    ] = None
    revision: Annotated[
        str | None,
        Setting("the hub revision of `--model`, as the engines were given it", flag="--revision", router_only=True),
    ] = None
    chat_template: Annotated[
        str | None,
        Setting(
            "the [template that the engines were given](engines.md#tokens-must-agree): a file, or its text",
            "the model's own",
            flag="--chat-template",
            metavar="TEMPLATE",
            router_only=True,
        ),
    ] = None
    tokenizer: Annotated[
        TokenizerMode | None,
        Setting(
            "[who makes the tokens](engines.md#who-makes-the-tokens); `auto` checks the router's against each "
            "engine's. It overrides each model's own setting",
            "auto",
            flag="--tokenizer",
        ),
    ] = None
    tokenize_budget_s: Annotated[
        Seconds,
        Setting(
            "the longest wait for an engine's `/tokenize`; 0 never asks", flag="--tokenize-budget-s", router_only=True
        ),
    ] = 0.25

    # Routing
    policy: Annotated[
        str,
        Setting(
            f"how to [choose a worker](how-it-works.md): {', '.join(OUR_POLICIES)}, or "
            "[your own policy](api.md#your-own-policy), as `MODULE:CLASS` or by a name from `policies` or an entry "
            "point. It overrides each model's own setting",
            format=Format.POLICY,
            flag="--policy",
        ),
    ] = DEFAULT_POLICY
    policies: Annotated[
        dict[str, str],
        Setting(
            "[your own policies](api.md#your-own-policy), each as `NAME: MODULE:CLASS`. A model's `policy` may then "
            "be such a name",
            key="policies",
        ),
    ] = {}
    observe: Annotated[
        bool,
        Setting(
            "route by `--policy` (default: least_load), and "
            "[report what `cache_aware` would add](migrating.md#try-it-on-your-own-traffic)",
            flag="--observe",
        ),
    ] = False
    reply_headers: Annotated[bool, Setting("add the router's headers to replies", off_flag="--no-reply-headers")] = True

    # Calls to workers
    worker_api_key: Annotated[
        str | None,
        Setting(
            "the workers' API key: for the router's own calls, and for all once it has "
            "[tenants](security.md#keys-and-tenants)",
            format=Format.TOKEN,
            key="workers.api_key",
            flag="--worker-api-key",
            metavar="KEY",
            router_only=True,
        ),
    ] = None
    worker_admin_token: Annotated[
        str | None,
        Setting(
            "the workers' admin token. Under `up`, a change needs a restart",
            format=Format.TOKEN,
            key="workers.admin_token",
            flag="--worker-admin-token",
            metavar="TOKEN",
            router_only=True,
        ),
    ] = None
    stream_usage: Annotated[
        bool | None,
        Setting(
            "[ask for usage](engines.md#what-the-router-does-for-these-engines) on every stream, unseen by a client "
            "that did not",
            "of vLLM, SGLang and warmroute's worker",
            key="workers.stream_usage",
            flag="--stream-usage",
            off_flag="--no-stream-usage",
            off_text="ask no stream for usage, not even of the engines that are known to give it",
            router_only=True,
        ),
    ] = None
    warming: Annotated[
        bool,
        Setting(
            "keep the hottest shared prefixes in memory, to [warm](rollouts.md#warming) a new worker before it gets "
            "users. Pins are sent either way",
            key="workers.warming",
            off_flag="--no-warming",
        ),
    ] = True
    resume_streams: Annotated[
        bool,
        Setting(
            "[continue a broken stream](failures.md#resuming-a-stream) on another worker, where that is safe",
            key="workers.resume_streams",
            flag="--resume-streams",
        ),
    ] = False
    worker_ca: Annotated[
        str | None,
        Setting(
            "the certificates that https workers are checked against",
            "those of the system",
            Format.FILE,
            key="workers.ca_file",
            flag="--worker-ca",
            router_only=True,
            needs_restart=True,
        ),
    ] = None

    # Clients. `api_keys` are added to `access.tenants`.
    access: Access = Access()
    api_keys: Annotated[
        tuple[str, ...],
        Setting(
            "require one of these [keys](security.md#keys-and-tenants), each `KEY` or `TENANT:KEY`",
            flag="--api-keys",
            metavar="KEY",
            guard=True,
        ),
    ] = ()

    # Sessions
    sessions_enabled: Annotated[
        bool,
        Setting(
            "let requests name [sessions](gateway.md#sessions). Without them, the policy places every request",
            key="sessions.enabled",
            off_flag="--no-sessions",
        ),
    ] = True
    session_sources: Annotated[
        tuple[str, ...],
        Setting(
            "what names a session: `header:NAME`, `body:NAME` or `cookie:NAME`, in order",
            "[eight common ones](gateway.md#sessions)",
            Format.SESSION_SOURCE,
            key="sessions.sources",
            flag="--session-sources",
            metavar="SOURCE",
        ),
    ] = DEFAULT_SOURCES
    sessions: SessionRules = SessionRules()
    session_cookie: Annotated[
        bool,
        Setting("give a cookie to a request that names no session", key="sessions.cookie", flag="--session-cookie"),
    ] = False

    # Limits
    queue: QueueLimits = QueueLimits()
    shutdown_delay_s: Annotated[
        Seconds,
        Setting(
            "after SIGTERM, how long the router is unready but still takes requests",
            key="limits.shutdown_delay_s",
            flag="--shutdown-delay-s",
            router_only=True,
        ),
    ] = 0.0
    drain_s: Annotated[
        Seconds,
        Setting(
            "after SIGTERM and any shutdown delay, how long running requests have to finish",
            key="limits.drain_s",
            flag="--drain-s",
            router_only=True,
            needs_restart=True,
        ),
    ] = 120.0
    limits: Limits = Limits()

    # Logs and traces
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Setting("how much to log", flag="--log-level")
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"],
        Setting("[logs](monitoring.md#logs) as lines for people, or as JSON", flag="--log-format"),
    ] = "text"
    access_log: Annotated[
        str | None,
        Setting(
            "append [one JSON line for each request](tenants.md#the-access-log) to this file; `-` is standard output",
            flag="--access-log",
            metavar="FILE",
        ),
    ] = None
    otlp_endpoint: Annotated[
        str | None,
        Setting(
            "send OpenTelemetry [traces](monitoring.md#traces) to this collector, over HTTP",
            flag="--otlp-endpoint",
            metavar="URL",
        ),
    ] = None
    record_trace: Annotated[
        Path | None,
        Setting(
            "append the traffic to this file [as a trace](migrating.md#try-it-on-your-own-traffic), without its text",
            flag="--record-trace",
            metavar="FILE",
        ),
    ] = None
    record_key: Annotated[
        str | None,
        Setting(
            "the secret behind a recorded trace's block ids, which makes them agree across machines and files",
            "random, and kept",
            flag="--record-key",
            metavar="KEY",
        ),
    ] = None

    # These are derived, and no user sets them directly.
    models: tuple[ModelSpec, ...] | None = None  # the fleet file's
    digests: dict[str, str] = {}  # of the fleet file's other settings
    local_pool: PoolSpec | None = None  # the workers of `warmroute up` without a file
    fixed_policy: bool = False  # a flag gave `policy`, so it overrides each model's own

    def served_models(self) -> tuple[ModelSpec, ...]:
        """Without a fleet file, a pool for each role serves whatever its workers say that they do."""
        if self.models:
            return self.models
        listed: list[tuple[str, WorkerRole, list[str]]] = [
            ("default", "both", self.worker_urls),
            ("prefill", "prefill", self.prefill_urls),
            ("decode", "decode", self.decode_urls),
        ]
        pools = tuple(
            PoolSpec(name=name, role=role, urls=tuple(dict.fromkeys(urls)), feed_port=self.feed_port)
            for name, role, urls in listed
            if urls
        )
        if self.local_pool or not pools:
            pools = (self.local_pool or PoolSpec(leases=LeaseSource(), feed_port=self.feed_port),)
        return (ModelSpec(name=ANY_MODEL, pools=pools, kv_transfer=self.kv_transfer, split=self.split),)


def _declared_settings() -> dict[str, Field]:
    own = fields_of(RouterSettings)
    declared = {}
    for info in structs.fields(RouterSettings):
        if info.name in own:
            declared[info.name] = own[info.name]
        elif isinstance(info.default, Struct):
            for name, field in fields_of(type(info.default)).items():
                declared[f"{info.name}.{name}"] = field
    return declared


# Every setting by its attribute, such as "port" or "queue.size".
SETTINGS = _declared_settings()
