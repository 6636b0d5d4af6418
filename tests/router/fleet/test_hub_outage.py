"""A router or a sidecar that starts while the hub is busy."""

import asyncio
from types import SimpleNamespace

import httpx
import huggingface_hub
import pytest
from huggingface_hub import errors

from router.config.schema import ModelSpec, PoolSpec
from router.fleet.pools import Pools, RendererSource
from tests.support.stand_in import StandIn, loopback, until
from worker.engines import VLLM
from worker.protocol.errors import SetupError
from worker.protocol.feed import decode_message
from worker.rendering import refetch
from worker.rendering.model_files import HubUnavailableError, fetch_model
from worker.sidecar import main
from worker.sidecar.settings import SidecarSettings

SPEC = PoolSpec(source="acme/model", urls=())


@pytest.fixture
def hub(smollm2, monkeypatch):
    """Answers with `status`, and has nothing cached. Its errors are wrapped as the hub's client wraps them."""
    hub = SimpleNamespace(status=429)

    def snapshot_download(_name, *, local_files_only, **_):
        if hub.status == 200:
            return str(smollm2)
        if local_files_only:
            raise errors.LocalEntryNotFoundError("not cached")
        response = httpx.Response(hub.status, request=httpx.Request("GET", "http://127.0.0.1"))
        if hub.status == 404:
            raise errors.RepositoryNotFoundError("no such model", response=response)
        raise errors.LocalEntryNotFoundError("no files") from errors.HfHubHTTPError(str(hub.status), response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(refetch, "FIRST_WAIT_S", 0.01)
    return hub


@pytest.mark.parametrize(("status", "may_pass"), [(429, True), (503, True), (403, False), (404, False)])
def test_only_a_busy_or_failing_hub_is_worth_another_try(hub, status, may_pass):
    hub.status = status
    with pytest.raises(SetupError) as caught:
        fetch_model("acme/model", weights=False)
    assert isinstance(caught.value, HubUnavailableError) == may_pass


@pytest.mark.parametrize("spec", [SPEC, PoolSpec(urls=())], ids=["source", "--model"])
async def test_a_pool_starts_without_its_tokenizer_and_gets_it_later(hub, spec):
    pools = Pools(None, None, False, None)
    if not spec.source:
        pools.note_missing_default(RendererSource("acme/model"), "cannot download acme/model (429)")
    await pools.prepare([spec])
    pool = pools.take(ModelSpec(name="m", pools=(spec,)), spec, [], lambda: None)
    async with asyncio.TaskGroup() as tasks:
        pools.keep([pool], tasks)
        assert pool.renderer is None
        assert "cannot download acme/model (429)" in pool.tokenizer_problem
        with pytest.raises(SetupError):  # an operator who applies a revision is told at once
            await pools.prepare([PoolSpec(source="acme/other", urls=())])
        assert await pools.fatal_errors([PoolSpec(source="acme/other", urls=())]) == {}
        hub.status = 200
        await until(lambda: pool.renderer)
        assert pool.tokenizer_problem is None


async def test_a_wrong_name_still_stops_the_start(hub):
    hub.status = 404
    with pytest.raises(SetupError, match="check the name"):
        await Pools(None, None, False, None).prepare([SPEC])


async def test_a_sidecar_starts_without_its_tokenizer_and_gets_it_later(hub, enter, tmp_path, monkeypatch):
    stop = asyncio.Event()
    monkeypatch.setattr(main, "stop_event", lambda: stop)
    sock = loopback()
    url = f"http://127.0.0.1:{sock.getsockname()[1]}"
    engine = await enter(StandIn())
    settings = SidecarSettings(
        engine=VLLM, engine_url=f"{engine.url}/pod-0", events=f"ipc://{tmp_path}/events", state_dir=tmp_path
    )
    sidecar = asyncio.create_task(
        main.serve_sidecar(settings, sock, lambda: main.load_renderer("acme/model", None, None))
    )
    async with httpx.AsyncClient(base_url=url, trust_env=False) as client:

        async def announced():
            async with client.stream("GET", "/cache/events") as reply:
                return decode_message(await anext(reply.aiter_lines())).worker

        async def has_fingerprint():
            return (await announced()).fingerprint is not None

        assert (await announced()).id == f"{engine.id}/pod-0"
        assert not await has_fingerprint()
        hub.status = 200
        await until(has_fingerprint)
    stop.set()
    await sidecar
