"""Prepares the process that runs a router: its ports, its folder, and the interpreter."""

import asyncio
import contextlib
import ctypes
import gc
import signal
import socket
import sys

from worker.net.http import allow_many_sockets, base_url, is_loopback, listen

from ..config.router_settings import RouterSettings
from ..replication.state_folder import default_folder, state_home
from ..replication.trace_key import trace_key
from ..settings import RuntimeContext

SWITCH_INTERVAL_S = 0.001  # how long a thread that tokenizes a large prompt may hold the GIL from the event loop
GC_THRESHOLD = 20_000  # allocations between two collections; requests leave next to no cycles

# By default, glibc unmaps each large body when it is freed, and the next one pays for the page faults again.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
KEPT_FREE_BYTES = 16 << 20


def open_ports(settings: RouterSettings) -> tuple[socket.socket, socket.socket]:
    """Also fills in the trace's key and the state folder, whose default name may depend on the port."""
    sock = listen(settings.host, settings.port, "--port")
    admin_sock = listen(settings.host, settings.admin_port, "--admin-port")
    if settings.record_trace:
        folder = settings.state_dir or state_home() / "traces"
        settings.record_key = trace_key(settings.record_trace, settings.record_key, folder)
    if settings.state_dir is None:
        settings.state_dir = default_folder(settings.fleet_file, sock.getsockname()[1], settings.fleet)
    return sock, admin_sock


def addresses(settings: RouterSettings, sock: socket.socket, admin_sock: socket.socket) -> tuple[str, str]:
    """The URLs of the two ports."""
    admin_tls = None if is_loopback(admin_sock.getsockname()[0]) else settings.tls_cert
    return base_url(sock, settings.tls_cert), base_url(admin_sock, admin_tls)


def prepare_process(context: RuntimeContext) -> None:
    """Call it on the event loop, once everything large has been loaded."""
    allow_many_sockets()  # each stream takes two
    with contextlib.suppress(AttributeError):  # only glibc has mallopt
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, KEPT_FREE_BYTES)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    if context.source:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, context.source.watch.asked.set)
