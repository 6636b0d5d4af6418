import contextlib

import pytest

from tests.support.stand_in import StandIn, live_router


@pytest.fixture
async def enter():
    async with contextlib.AsyncExitStack() as stack:
        yield stack.enter_async_context


@pytest.fixture
def fleet(enter, renderer):
    """Starts stand-in workers and a router in front of them."""

    async def start(count=1, **settings):
        workers = [await enter(StandIn()) for _ in range(count)]
        return await enter(live_router(workers, renderer, **settings)), *workers

    return start
