"""Seeded multi-turn traffic, written in the dialect of each route, and the count that vLLM gives back."""

import json
import random

from tests.live.engines import MODEL_NAME

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
WORDS = "river stone cloud paper engine garden window silver market winter letter bridge forest candle music".split()
SCHEMA = {"type": "object", "properties": {"z": {}, "a": {}}}
OUTPUT_TOKENS = 2


class Conversation:
    """With `agent`, every other turn is a tool's result, after an answer with reasoning and a call."""

    def __init__(self, rng, path, agent):
        self.path = path
        self.turns_left = rng.randint(3, 6)
        self._rng = rng
        self._agent = agent
        self._system = f"You are assistant number {rng.randrange(3)}. Keep to the point, and answer in a few words."
        self._history = [{"role": "user", "content": self._words(10, 40)}]
        self._calls_next = agent

    def body(self):
        body = {"model": MODEL_NAME, "temperature": 0}
        if self.path == CHAT:
            body |= {"messages": [{"role": "system", "content": self._system}, *self._history]}
            tool = {"type": "function", "function": {"parameters": SCHEMA, "name": "find"}}
        elif self.path == MESSAGES:
            system = [f"x-anthropic-billing-header: cch={self._rng.randrange(99999)}", self._system]
            body |= {"messages": self._history, "system": [{"type": "text", "text": text} for text in system]}
            tool = {"name": "find", "input_schema": SCHEMA}
        else:
            body |= {"input": self._history, "instructions": self._system}
            tool = {"type": "function", "name": "find", "parameters": SCHEMA}
        body["max_output_tokens" if self.path == RESPONSES else "max_tokens"] = OUTPUT_TOKENS
        return body | ({"tools": [tool]} if self._agent else {})

    def advance(self, reply):
        self.turns_left -= 1
        if self._calls_next:
            self._history += self._tool_round(f"c{self.turns_left}", self._words(3, 8), self._words(3, 20))
        else:
            answer = reply["choices"][0]["message"]["content"] if self.path == CHAT else self._words(2, 6)
            self._history += [{"role": "assistant", "content": answer}, {"role": "user", "content": self._words(5, 30)}]
        self._calls_next = self._agent and not self._calls_next

    def cached_tokens(self, reply):
        usage = reply["usage"]
        if self.path == MESSAGES:
            return usage["cache_read_input_tokens"]
        return usage["prompt_tokens_details" if self.path == CHAT else "input_tokens_details"]["cached_tokens"]

    def _tool_round(self, call_id, thought, result):
        arguments = {"z": self._words(1, 2), "a": 1}
        function = {"name": "find", "arguments": json.dumps(arguments)}
        if self.path == CHAT:
            call = {"id": call_id, "type": "function", "function": function}
            return [
                {"role": "assistant", "content": None, "reasoning_content": thought, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call_id, "content": result},
            ]
        if self.path == MESSAGES:
            use = {"type": "tool_use", "id": call_id, "name": "find", "input": arguments}
            return [
                {"role": "assistant", "content": [{"type": "thinking", "thinking": thought, "signature": "s"}, use]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
            ]
        return [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]},
            {"type": "function_call", "call_id": call_id, **function},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]

    def _words(self, least, most):
        return " ".join(self._rng.choices(WORDS, k=self._rng.randint(least, most)))


class Traffic:
    """A fixed number of open conversations. One that ends gives its place to a new one on the same route."""

    def __init__(self, paths, *, agent, open_conversations):
        self._rng = random.Random(1)
        self._agent = agent
        self._place = 0
        self._open = [Conversation(self._rng, paths[n % len(paths)], agent) for n in range(open_conversations)]

    def next_conversation(self):
        """Never the last one again: a block that ends in its answer may not have come through the feed yet."""
        place = self._place = (self._place + self._rng.randrange(1, len(self._open))) % len(self._open)
        if not self._open[place].turns_left:
            self._open[place] = Conversation(self._rng, self._open[place].path, self._agent)
        return self._open[place]
