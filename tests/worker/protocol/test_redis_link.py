import asyncio

from worker.protocol.redis_link import RedisLink


async def test_a_loop_of_commands_stops_wherever_it_is_cancelled(redis):
    client = RedisLink(redis.url)

    async def loop():
        for _ in range(1000):
            await client.call("PING")

    for turns in range(30):
        task = asyncio.create_task(loop())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), await client.call("ECHO", "next")) == (True, b"next")
    await client.aclose()
