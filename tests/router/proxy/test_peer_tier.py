"""Copies through vLLM's peer tier. The field is the one that its `OffloadingConnector` reads."""

import json

from tests.support.fed_stand_in import FedStandIn
from tests.support.rollouts import models, pool
from tests.support.stand_in import live_router, until
from tests.support.traffic import tokens
from worker.protocol.feed import Tier
from worker.protocol.hashing import block_hashes


async def test_a_request_that_leaves_its_prefix_names_the_peer_that_has_it(enter, renderer):
    home, other = [await enter(FedStandIn(engine="vllm")) for _ in range(2)]
    router = await enter(live_router([], renderer, models=models(pool("main", home, other, peer_port=7700))))
    await until(lambda: len(router.app.fleet.ready()) == 2)
    body = {"model": "m", "prompt": tokens("peer", 800)}
    home.feed.publish(dict.fromkeys(block_hashes(body["prompt"]), Tier.DEVICE), False)
    await until(lambda: any(member.index and member.index.blocks for member in router.app.fleet.members.values()))
    await router.post(body)
    assert [json.loads(sent) for _, sent in home.received] == [body]
    await router.admin("/drain", {"worker": home.id})
    assert (await router.post(body)).headers["x-warmroute-reason"] == "copy"
    [sent] = [json.loads(sent) for _, sent in other.received]
    source = sent.pop("kv_transfer_params")["remote_kv_source"]
    assert (sent, bool(source.pop("kv_request_id"))) == (body, True)
    assert source == {"remote_host": "127.0.0.1", "remote_port": 7700}
