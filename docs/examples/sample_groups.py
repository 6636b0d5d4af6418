"""Samples each prompt four times, as an RL trainer does, with no proxy. Usage: sample_groups.py MODEL WORKER_URL..."""

import asyncio
import sys

import httpx
import warmroute

PROMPTS = [f"Problem {number}: " + "Think it through step by step. " * 20 for number in range(3)]


async def sample(router: warmroute.Router, client: httpx.AsyncClient, prompt: str) -> None:
    async with router.pick({"prompt": prompt, "max_tokens": 8}) as pick:
        try:
            reply = await client.post(pick.url, json=pick.body, headers=pick.headers)
        except httpx.TransportError as error:
            pick.finish(error=error)
            raise
        pick.finish(status=reply.status_code, usage=reply.json().get("usage"))
        print(prompt[:9], pick.worker_id, pick.reason, pick.predicted_tokens)


async def main(model: str, worker_urls: list[str]) -> None:
    async with warmroute.Router(worker_urls=worker_urls, model=model) as router, httpx.AsyncClient() as client:
        for _ in range(4):
            await asyncio.gather(*(sample(router, client, prompt) for prompt in PROMPTS))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
