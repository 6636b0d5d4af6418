"""Starts a router for one policy, in a process of its own, so that it shares no event loop with the client."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable

import msgspec
import uvloop
from msgspec import Struct

from worker.net.http import allow_many_sockets, base_url
from worker.protocol.errors import RequestError, SetupError

from ...app import App, running_router
from ...config.router_settings import RouterSettings
from ...fleet.pools import RendererSource, load_renderer

POLL_S = 0.05
STOP_WAIT_S = 5.0
_RESET = b"reset"


class RouterPlan(Struct, frozen=True):
    policy: str
    worker_urls: list[str]
    source: RendererSource | None = None
    feed_port: int | None = None
    worker_api_key: str | None = None
    worker_admin_token: str | None = None


class OwnRouter:
    """It takes one command on each line of its standard input, and ends when that closes."""

    def __init__(self, url: str, process: asyncio.subprocess.Process) -> None:
        self.url = url
        self._process = process

    async def reset_caches(self) -> None:
        await self.ask(_RESET)

    async def ask(self, command: bytes) -> None:
        """It answers with a line of JSON: null, or why it failed."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(command + b"\n")
        answer = await self._process.stdout.readline()
        if problem := msgspec.json.decode(answer) if answer else "a router has stopped":
            raise SetupError(problem)


@contextlib.asynccontextmanager
async def own_router(plan: RouterPlan) -> AsyncIterator[OwnRouter]:
    """Gives it once every worker is ready."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as sock:
        command = sys.executable, "-P", "-m", __name__, str(sock.fileno())
        process = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[sock.fileno()], start_new_session=True
        )
        router = OwnRouter(base_url(sock), process)
    try:
        await router.ask(msgspec.json.encode(plan))
        yield router
    finally:
        assert process.stdin is not None
        process.stdin.close()
        await asyncio.wait([asyncio.create_task(process.wait())], timeout=STOP_WAIT_S)
        with contextlib.suppress(ProcessLookupError):
            process.kill()


async def _serve(sock: socket.socket, answer: Callable[[str | None], None]) -> None:
    plan = msgspec.json.decode(sys.stdin.buffer.readline(), type=RouterPlan)
    settings = RouterSettings(
        worker_urls=plan.worker_urls,
        policy=plan.policy,
        fixed_policy=True,
        feed_port=plan.feed_port,
        worker_api_key=plan.worker_api_key,
        worker_admin_token=plan.worker_admin_token,
        drain_s=0.1,
    )
    async with running_router(settings, load_renderer(plan.source) if plan.source else None, sock, None) as (app, _):
        await _until_ready(app)
        answer(None)
        while await asyncio.to_thread(sys.stdin.buffer.readline):
            await app.weights.reset_caches(None)
            answer(None)


async def _until_ready(app: App) -> None:
    while unready := [member for member in app.fleet.members.values() if not member.usable]:
        for member in unready:
            if member.state in ("down", "paused") or (member.state == "ready" and member.problems):
                raise SetupError(f"the worker {member.view.id} cannot be used: {member.problems[0]}")
        await asyncio.sleep(POLL_S)


def _main() -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # a user's policy may print

    def answer(problem: str | None) -> None:
        answers.write(msgspec.json.encode(problem) + b"\n")

    allow_many_sockets()
    try:
        uvloop.run(_serve(socket.socket(fileno=int(sys.argv[1])), answer))
    except* (SetupError, RequestError) as errors:
        answer(str(errors.exceptions[0]))


if __name__ == "__main__":
    _main()
