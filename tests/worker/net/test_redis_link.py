import asyncio
import tempfile

from tests.support.processes import Redis
from worker.net.redis_link import RedisLink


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


async def test_a_unix_socket_a_password_and_a_database(start):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own may be too long a path for a socket
        redis = start(Redis("--unixsocket", f"{folder}/redis"))
        redis.client.config_set("requirepass", "p@ss")
        client = RedisLink(f"unix://:p%40ss@{folder}/redis?db=3")
        await client.call("SET", "key", 1)
        assert list(redis.client.info("keyspace")) == ["db3"]
        await client.aclose()
