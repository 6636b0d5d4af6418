"""What a router is told at its start, by flags and by its fleet file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from worker.net.watch import FileWatch

from .config.access import Access
from .config.limits import Limits
from .config.policy_names import DEFAULT_POLICY
from .config.schema import LeaseSource, ModelSpec, PoolSpec, TokenizerMode
from .config.session_sources import DEFAULT_SOURCES
from .fleet.discovery.local import LocalWorkers
from .fleet.pools import RendererSource
from .fleet.route import ANY_MODEL
from .scheduling.queue import QueueLimits
from .scheduling.sessions import SessionRules

# A reload cannot change these.
FIXED_AT_START = (
    "host",
    "port",
    "admin_port",
    "redis_url",
    "fleet",
    "drain_s",
    "tls_cert",
    "tls_key",
    "worker_ca",
)


class RouterSettings(Struct, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 0
    admin_port: int = 0
    fleet_file: Path | None = None
    models: tuple[ModelSpec, ...] | None = None  # from a fleet file
    digests: dict[str, str] = {}  # of its other settings
    fleet: str | None = None
    state_dir: Path | None = None  # without one, nothing outlasts the process
    processes: int = 1
    worker_urls: list[str] = []
    local_pool: PoolSpec | None = None
    redis_url: str | None = None
    policy: str = DEFAULT_POLICY
    policies: dict[str, str] = {}  # the file's, each as MODULE:CLASS
    fixed_policy: bool = False  # a flag gave it, so it overrides each model's own
    admin_token: str | None = None
    worker_admin_token: str | None = None
    worker_api_key: str | None = None
    access: Access = Access()
    tls_cert: str | None = None
    tls_key: str | None = None
    worker_ca: str | None = None
    limits: Limits = Limits()
    resume_streams: bool = False
    feed_port: int | None = None
    stream_usage: bool | None = None  # None: of the engines that are known to give it
    warming: bool = True
    tokenizer: TokenizerMode | None = None  # overrides each model's own
    tokenize_budget_s: float = 0.25
    reply_headers: bool = True
    drain_s: float = 120.0
    shutdown_delay_s: float = 0.0
    queue: QueueLimits = QueueLimits()
    sessions: SessionRules = SessionRules()
    session_sources: Sequence[str] = DEFAULT_SOURCES
    session_cookie: bool = False
    observe: bool = False
    record_trace: Path | None = None
    record_key: str | None = None
    otlp_endpoint: str | None = None

    def served_models(self) -> tuple[ModelSpec, ...]:
        """Without a fleet file, one pool serves whatever its workers say that they do."""
        urls = tuple(dict.fromkeys(self.worker_urls)) or None
        pool = self.local_pool or PoolSpec(urls=urls, leases=None if urls else LeaseSource(), feed_port=self.feed_port)
        return self.models or (ModelSpec(name=ANY_MODEL, pools=(pool,)),)


class SettingsSource(Protocol):
    """Where a router reads its settings again."""

    watch: FileWatch

    def read(self) -> RouterSettings:
        """Raises SetupError."""

    def read_secrets(self) -> RouterSettings:
        """After `read` has failed: the settings in use, with the keys and tokens that the files give now."""


class RuntimeContext(Struct):
    """What the command that runs a router gives it beyond settings."""

    source: SettingsSource | None = None
    local: LocalWorkers | None = None
    renderer_source: RendererSource | None = None  # of --model, for the serving processes to load it too
    serving_command: list[str] = []  # starts a serving process
    policies: dict[str, object] = {}  # that a program has given as objects, by name
