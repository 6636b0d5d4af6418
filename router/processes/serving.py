"""A serving process: a proxy whose dispatcher, settings and catalog are its supervisor's."""

import asyncio
import contextlib
import logging
import socket

from worker.net.tls import client_context
from worker.protocol.errors import SetupError

from ..fleet.catalog import Catalog
from ..fleet.control import Control
from ..prompts.engine_tokens import EngineTokenizer
from ..prompts.preprocessor import Preprocessor
from ..proxy.front_end import ProxySettings
from ..proxy.proxy import Proxy
from . import messages
from .link import Link
from .messages import ToServing, ToSupervisor
from .remote import RemoteDispatcher
from .tokenizations import Tokenizations

log = logging.getLogger("warmroute.router")

HEARTBEAT_S = 0.25

_Order = messages.Configure | messages.Abandon


class ServingProcess:
    def __init__(self) -> None:
        self._link: Link[ToSupervisor, ToServing] = Link(ToServing, self._receive)
        self._tokenizations = Tokenizations()
        self._dispatcher = RemoteDispatcher(self._link, self._tokenizations)
        self._orders: asyncio.Queue[_Order] = asyncio.Queue()
        self._catalogs: asyncio.Queue[messages.NewCatalog] = asyncio.Queue()  # apart, since one may take long to load
        self._catalog = Catalog()

    async def run(self, sock: socket.socket, link_sock: socket.socket, stop: asyncio.Event) -> None:
        """Serves until `stop` is set or the supervisor has gone, and then lets running requests finish."""
        async with contextlib.AsyncExitStack() as stack:
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            await self._link.connect(link_sock)
            stack.callback(self._link.close)
            stack.callback(tasks.create_task(self._stop_when_lost(stop)).cancel)
            first = tasks.create_task(self._first_settings())
            stopped = tasks.create_task(stop.wait())
            await asyncio.wait([first, stopped], return_when=asyncio.FIRST_COMPLETED)
            if stop.is_set():
                first.cancel()
                return
            settings = first.result()
            control = Control(None, settings.worker_api_key, client_context(settings.worker_ca))
            stack.push_async_callback(control.close)
            tokenizer = EngineTokenizer(control, settings.tokenize_budget_s)
            stack.callback(tokenizer.close)
            preprocessor = Preprocessor(lambda: self._catalog, tokenizer, settings.rules)
            proxy = Proxy(settings, self._dispatcher, self._dispatcher, preprocessor)
            for work in (self._obey(proxy, preprocessor, control), self._follow_catalogs(), self._beat(proxy)):
                stack.callback(tasks.create_task(work).cancel)
            async with proxy.serving(sock):
                await stopped

    def _receive(self, message: ToServing) -> None:
        if isinstance(message, messages.Configure | messages.Abandon):
            self._orders.put_nowait(message)
        elif isinstance(message, messages.NewCatalog):
            self._catalogs.put_nowait(message)
        else:
            self._dispatcher.receive(message)

    async def _first_settings(self) -> ProxySettings:
        await self._take_catalog()
        order = await self._orders.get()
        assert isinstance(order, messages.Configure)
        self._note_limits(order.settings)
        return order.settings

    async def _obey(self, proxy: Proxy, preprocessor: Preprocessor, control: Control) -> None:
        while True:
            order = await self._orders.get()
            if isinstance(order, messages.Abandon):
                proxy.abandon(order.url, order.paused)
                continue
            self._note_limits(order.settings)
            control.set_secrets(None, order.settings.worker_api_key)
            preprocessor.configure(order.settings.rules)
            with contextlib.suppress(SetupError):  # the supervisor reports it
                proxy.configure(order.settings)

    def _note_limits(self, settings: ProxySettings) -> None:
        tenants = settings.access.tenants
        self._dispatcher.confirm_open(any(tenant.requests_per_s or tenant.max_concurrent for tenant in tenants))

    async def _follow_catalogs(self) -> None:
        while True:
            await self._take_catalog()

    async def _take_catalog(self) -> None:
        """A tokenizer that the supervisor has loaded and this process cannot is a fault that ends the process."""
        message = await self._catalogs.get()
        while not self._catalogs.empty():
            message = self._catalogs.get_nowait()
        await asyncio.to_thread(self._tokenizations.load_renderers, message)
        self._catalog = self._tokenizations.unpack_catalog(message)

    async def _beat(self, proxy: Proxy) -> None:
        while True:
            self._link.send(messages.Heartbeat(proxy.stats()))
            await asyncio.sleep(HEARTBEAT_S)

    async def _stop_when_lost(self, stop: asyncio.Event) -> None:
        await self._link.lost.wait()
        self._dispatcher.lose()
        stop.set()
