"""Goes on trying to load a tokenizer that the hub could not supply at first."""

import asyncio
import logging
import random
from collections.abc import Callable

from ..protocol.errors import SetupError
from .renderer import Renderer

log = logging.getLogger("warmroute.rendering")

FIRST_WAIT_S = 2.0
LONGEST_WAIT_S = 120.0


async def refetch(load: Callable[[], Renderer | None]) -> Renderer | None:
    """Calls `load` on a thread until it raises no SetupError. Jitter keeps the pods of one release apart."""
    wait_s = FIRST_WAIT_S
    while True:
        await asyncio.sleep(wait_s * random.uniform(0.5, 1))
        try:
            return await asyncio.to_thread(load)
        except SetupError as error:
            log.warning("%s; trying again", error)
        wait_s = min(2 * wait_s, LONGEST_WAIT_S)
