import asyncio
from argparse import Namespace

from router.cli.admin_client import call
from router.tools.doctor.calls import Access, Calls
from tests.support.stand_in import StandIn


async def test_commands_reach_loopback_directly_whatever_the_proxy_variables_say(fleet, enter, monkeypatch):
    router, worker = await fleet()
    proxy = await enter(StandIn())
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "fd00::/8")
    args = Namespace(admin_url=router.admin_url, admin_token=None, admin_token_file=None, admin_ca=None)
    listed = await asyncio.to_thread(call, args, "GET", "/workers")
    examined = await asyncio.to_thread(Calls(Access(router.admin_url)).workers)
    assert listed["workers"][0]["id"] == examined[0].id == worker.id
