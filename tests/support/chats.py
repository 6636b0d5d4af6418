"""Multi-turn chats through the `openai` client."""

import openai

from tests.support.traffic import words


class Chat:
    def __init__(self, seed, opening_words=40):
        self._seed, self._opening_words = seed, opening_words
        self.messages = []
        self.home = None

    def ask(self):
        count = 12 if self.messages else self._opening_words
        self.messages.append({"role": "user", "content": words((self._seed, len(self.messages)), count)})
        return {"model": "m", "messages": self.messages, "max_tokens": 8, "temperature": 0}

    def turn(self, router, stream=False):
        """Takes a turn, which must go to the chat's first worker, and returns the headers and the cached tokens."""
        with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0) as client:
            options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
            raw = client.chat.completions.with_raw_response.create(**self.ask(), **options)
            if stream:
                *chunks, reply = raw.parse()
                text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            else:
                reply = raw.parse()
                text = reply.choices[0].message.content
        self.messages.append({"role": "assistant", "content": text})
        self.home = self.home or raw.headers["x-warmroute-worker"]
        assert raw.headers["x-warmroute-worker"] == self.home
        return raw.headers, reply.usage.prompt_tokens_details.cached_tokens
