"""A real worker is killed in the middle of a stream."""

import openai

from tests.support.processes import Router, Worker


def test_the_client_reads_the_text_of_an_undisturbed_run(start, smollm2):
    workers = [start(Worker(smollm2)) for _ in range(2)]
    urls = [worker.ready().url for worker in workers]
    router = start(Router("--model", smollm2, "--resume-streams", "--worker-urls", *urls)).ready(2)
    chats = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0).chat.completions
    request = {"model": "m", "messages": [{"role": "user", "content": "Describe a river."}]}
    request |= {"temperature": 0, "max_tokens": 32}
    whole = chats.create(**request)

    reply = chats.with_raw_response.create(**request, stream=True, stream_options={"include_usage": True})
    [victim] = [worker for worker in workers if worker.id == reply.headers["x-warmroute-worker"]]
    chunks = []
    for chunk in reply.parse():
        chunks.append(chunk)
        if len(chunks) == 6:
            victim.kill()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == whole.choices[0].message.content
    counts = [(usage.prompt_tokens, usage.completion_tokens) for usage in (chunks[-1].usage, whole.usage)]
    assert (counts[0], len({chunk.id for chunk in chunks}), router.record(reply)["resumed"]) == (counts[1], 1, 1)
