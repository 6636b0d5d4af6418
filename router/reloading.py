"""Gives a running router its settings: at the start, and again whenever their files change."""

import asyncio
import logging
import ssl
from collections.abc import Mapping

from worker.protocol.access import AdminRule
from worker.protocol.errors import SetupError
from worker.protocol.tls import load_certificate, server_context

from .config.own_settings import differing
from .config.schema import Proof
from .fleet.hot_prefixes import HotPrefixes
from .gateway.services import Services
from .gateway.session_names import SessionNames
from .processes.hub import Hub
from .replication.state_file import StateFile
from .rollout.controller import Controller
from .settings import FIXED_AT_START, RouterSettings, SettingsSource

log = logging.getLogger("warmroute.router")


class LiveSettings:
    """Keys and tokens follow their files even when the rest cannot, and no reload opens a port unasked."""

    def __init__(
        self,
        settings: RouterSettings,
        source: SettingsSource | None,
        services: Services,
        controller: Controller,
        state_file: StateFile,
        hub: Hub | None,
        admin_host: str,
    ) -> None:
        self.settings = self._first = settings
        self.restart_needed: list[str] = []  # the settings that the file has changed in vain
        self.admin_rule = AdminRule(admin_host, settings.admin_token)
        self.tls: ssl.SSLContext | None = server_context(settings.tls_cert, settings.tls_key)
        self._source = source
        self._services = services
        self._controller = controller
        self._state_file = state_file
        self._hub = hub
        services.tenants.keep_closed(state_file.saved.proof if settings.models else Proof.NONE)
        self._adopt_secrets(settings)
        self._adopt(settings)

    @property
    def error(self) -> str | None:
        """Why the files' latest content is not in use."""
        return self._source.watch.error if self._source else None

    async def run(self) -> None:
        await self._save_proof()
        if self._source:
            await self._source.watch.run(self._reload)

    async def differing(self, digests: Mapping[str, object]) -> list[str]:
        """The settings of another fleet file that are not this router's."""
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
        await self._controller.check(settings.served_models())
        self._adopt(settings)
        if self._hub:
            self._hub.reload()
        self._controller.file_changed(settings.served_models())
        self.restart_needed = [name for name in FIXED_AT_START if getattr(settings, name) != getattr(self._first, name)]
        if self.restart_needed:
            log.warning("only a restart changes %s", ", ".join(self.restart_needed))
        if self.tls and self._first.tls_cert:
            load_certificate(self.tls, self._first.tls_cert, self._first.tls_key)

    async def _save_proof(self) -> None:
        if self._first.models:
            await self._state_file.keep(proof=self._services.tenants.least)

    def _adopt_secrets(self, settings: RouterSettings) -> None:
        tenants = self._services.tenants
        was_closed = tenants.closed
        tenants.configure(settings.access)
        if tenants.closed and not was_closed:
            log.warning("every request is refused: give a tenant a key, or set access.open to let clients in without")
        if tenants.guarded:
            self._controller.share_alias_key()
        self.admin_rule.set_token(settings.admin_token)
        self._services.control.set_secrets(settings.worker_admin_token, settings.worker_api_key)

    def _adopt(self, settings: RouterSettings) -> None:
        services, intake = self._services, self._services.intake
        self.settings = settings
        intake.names = SessionNames(settings.session_sources, settings.session_cookie)
        intake.stream_usage = settings.stream_usage
        intake.resume_streams = settings.resume_streams
        intake.limits = services.server.limits = services.transport.limits = settings.limits
        services.placer.sessions.rules = settings.sessions
        services.waiting.queue.limits = settings.queue
        services.warmer.hot = (services.warmer.hot or HotPrefixes()) if settings.warming else None
