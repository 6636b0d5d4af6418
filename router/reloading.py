"""Gives a running router its settings: at the start, and again whenever their files change."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from worker.net.access import AdminRule
from worker.net.tls import load_certificate, server_context
from worker.protocol.errors import SetupError

from .config.access import Proof
from .config.declaration import Format
from .config.file_source import FileSource
from .config.own_settings import differing
from .config.policy_loading import PolicyLoader
from .config.router_settings import SETTINGS, RouterSettings
from .dispatch.dispatcher import Dispatcher
from .fleet.control import Control
from .prompts.preprocessor import Preprocessor, PromptRules
from .proxy.front_end import FrontEnd, ProxySettings
from .replication.aliases import WorkerAliases
from .replication.state_file import StateFile
from .rollout.controller import Controller
from .telemetry.watchers import is_tracing
from .warmup.hot_prefixes import HotPrefixes

log = logging.getLogger("warmroute.router")

_NEED_RESTART = tuple(name for name, field in SETTINGS.items() if field.setting.needs_restart)
_SECRETS = ("access", *(name for name, field in SETTINGS.items() if field.setting.format is Format.TOKEN))


class LiveSettings:
    """The settings in use. It hands them to each part's `configure`, and is the only caller of those.

    It fails closed. Keys and tokens follow their files even when the fleet file has errors, so a revoked key stops
    working. A file that asks less of clients than it did refuses every request, until it says `access.open`.
    """

    def __init__(
        self,
        settings: RouterSettings,
        source: FileSource | None,
        admin_host: str,
        *,
        front: FrontEnd,
        preprocessor: Preprocessor,
        dispatcher: Dispatcher,
        controller: Controller,
        control: Control,
        aliases: WorkerAliases,
        hot_prefixes: HotPrefixes,
        policy_loader: PolicyLoader,
        state_file: StateFile,
        has_local_workers: bool,
    ) -> None:
        self.settings = settings
        self._initial = settings
        self.restart_needed: list[str] = []  # the settings that the file has changed, and that only a restart applies
        self.admin_rule = AdminRule(admin_host, settings.admin_token)
        self.admin_tls = server_context(settings.tls_cert, settings.tls_key)
        self._source = source
        self._fixed = _NEED_RESTART
        if has_local_workers:  # they were given their admin token when the router started them
            self._fixed += ("worker_admin_token",)
        self._ports: list[Callable[[ProxySettings], None]] = [front.configure]
        self._preprocessor = preprocessor
        self._dispatcher = dispatcher
        self._controller = controller
        self._control = control
        self._aliases = aliases
        self._hot_prefixes = hot_prefixes
        self._policy_loader = policy_loader
        self._state_file = state_file
        # The most that the fleet file has asked of clients since it last said `open`. It outlasts a restart.
        self._required_proof = state_file.saved.proof if settings.models else Proof.NONE
        self._adopt(settings)

    @property
    def error(self) -> str | None:
        """Why the files' latest content is not in use."""
        return self._source.watch.error if self._source else None

    def also_configure(self, configure: Callable[[ProxySettings], None]) -> None:
        """For a further port that faces clients."""
        self._ports.insert(0, configure)
        configure(proxy_settings(self.settings))

    async def run(self) -> None:
        await self._save_proof()
        if self._source:
            await self._source.watch.run(self._reload)

    async def differing(self, digests: Mapping[str, object]) -> list[str]:
        """The keys in which another fleet file, given by its digests, differs from this router's."""
        if self._source:
            await self._source.watch.catch_up(self._reload)
        return differing(digests, self.settings.digests)

    async def _reload(self) -> None:
        assert self._source is not None
        try:
            settings = await asyncio.to_thread(self._source.read)
        except SetupError:
            self._adopt_secrets(await asyncio.to_thread(self._source.read_secrets))
            raise
        self._adopt_secrets(settings)
        await self._save_proof()
        self._policy_loader.declare(settings.policies)
        await self._controller.check(settings.served_models())
        fixed = {name: getattr(self._initial, name) for name in self._fixed}
        self._adopt(replace(settings, **fixed))
        self._controller.file_changed(settings.served_models())
        self.restart_needed = [name for name, value in fixed.items() if getattr(settings, name) != value]
        if self.restart_needed:
            log.warning("only a restart changes %s", ", ".join(self.restart_needed))

    async def _save_proof(self) -> None:
        if self._initial.models:
            await self._state_file.keep(proof=self._required_proof)

    def _adopt_secrets(self, other: RouterSettings) -> None:
        secrets = {name: getattr(other, name) for name in _SECRETS if name not in self._fixed}
        self._adopt(replace(self.settings, **secrets))

    def _adopt(self, settings: RouterSettings) -> None:
        access = settings.access
        self._required_proof = access.file_proof if access.open else max(self._required_proof, access.file_proof)
        access = replace(access, closed=access.proof < self._required_proof)
        if access.closed and not self.settings.access.closed:
            log.warning("every request is refused: give a tenant a key, or set access.open to let clients in without")
        settings = replace(settings, access=access)
        self.settings = settings
        self.admin_rule.set_token(settings.admin_token)
        self._control.set_secrets(settings.worker_admin_token, settings.worker_api_key)
        self._preprocessor.configure(prompt_rules(settings))
        self._dispatcher.configure(access, settings.limits.max_requests, settings.queue, settings.sessions)
        self._hot_prefixes.configure(enabled=settings.warming)
        if self._dispatcher.tenants.guarded:
            self._aliases.need()
        # These two come last, since a certificate that cannot be read must hold back nothing else.
        for configure in self._ports:
            configure(proxy_settings(settings))
        if self.admin_tls and settings.tls_cert:
            load_certificate(self.admin_tls, settings.tls_cert, settings.tls_key)


def prompt_rules(settings: RouterSettings) -> PromptRules:
    return PromptRules(
        limits=settings.limits,
        session_sources=settings.session_sources,
        session_cookie=settings.session_cookie,
        stream_usage=settings.stream_usage,
        resume_streams=settings.resume_streams,
    )


def proxy_settings(settings: RouterSettings) -> ProxySettings:
    return ProxySettings(
        access=settings.access,
        rules=prompt_rules(settings),
        reply_headers=settings.reply_headers,
        worker_api_key=settings.worker_api_key,
        worker_ca=settings.worker_ca,
        tokenize_budget_s=settings.tokenize_budget_s,
        tls_cert=settings.tls_cert,
        tls_key=settings.tls_key,
        drain_s=settings.drain_s,
        cors_origins=settings.cors_origins,
        extra_paths=settings.extra_paths,
        traces=is_tracing(settings.otlp_endpoint),
    )
