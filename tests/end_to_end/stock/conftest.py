import pytest

from tests.support.processes import Redis, Router
from tests.support.stock_fleet import StockFleet

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}Tool: {{ tool.function.name }}. {% endfor %}"
    "{% if mood %}Mood: {{ mood }}. {% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|im_end|>{% endfor %}"
)


@pytest.fixture(scope="module")
def shared_router(smollm2):
    with Redis() as redis, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONHASHSEED", "1")
        with Router("--redis-url", redis.url, "--model", smollm2, "--chat-template", TEMPLATE) as router:
            patch.undo()
            yield router, redis


@pytest.fixture
def fleet(shared_router, start):
    return StockFleet(*shared_router, start)


@pytest.fixture
def own_fleet(redis, smollm2, start):
    """For a test that breaks the router or Redis, or reads totals."""
    return StockFleet(start(Router("--redis-url", redis.url, "--model", smollm2)), redis, start)
