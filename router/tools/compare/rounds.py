"""Plays a workload through each contender in turn, several times over."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence

from ..simulator.results import Run
from .routers import RouterPlan, own_router

Play = Callable[[str, str, int], Awaitable[Run]]  # given the contender's name, its URL and the round, from 0


async def play_rounds(
    plans: Sequence[RouterPlan], rivals: Mapping[str, str], rounds: int, resets_caches: bool, play: Play
) -> dict[str, list[Run]]:
    """Every other round goes in reverse, so that a fleet which warms up or slows down favours nobody."""
    async with contextlib.AsyncExitStack() as stack:
        routers = {plan.policy: await stack.enter_async_context(own_router(plan)) for plan in plans}
        urls = {name: router.url for name, router in routers.items()} | dict(rivals)
        runs: dict[str, list[Run]] = {name: [] for name in urls}
        for number in range(rounds):
            for name in reversed(urls) if number % 2 else urls:
                if resets_caches:
                    await routers.get(name, routers[plans[0].policy]).reset_caches()
                runs[name].append(await play(name, urls[name], number))
    return runs
