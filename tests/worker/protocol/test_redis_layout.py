import asyncio

from worker.protocol.redis_layout import connect


async def test_a_loop_of_commands_stops_wherever_it_is_cancelled(redis):
    client = connect(redis.url)

    async def loop():
        for _ in range(1000):
            await client.ping()

    for turns in range(30):
        task = asyncio.create_task(loop())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), await client.echo("next")) == (True, b"next")
    await client.aclose()
