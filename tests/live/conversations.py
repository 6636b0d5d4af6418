"""Conversations of several turns, as a client of each route writes them."""

import json
import random

from tests.live.corpus import markdown, source
from tests.live.engines import MODEL_NAME

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
ROUTES = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)
APPLICATIONS = 3
MAX_OUTPUT_TOKENS = 6
LAST_TURN_TOKENS = 800  # a prompt of this length gets no further turn, which might not fit the context
TOOL = "read_file"


class Conversation:
    """Shares its system prompt and tool with the others of its application. All but the first application call it."""

    path: str
    _limit_field = "max_tokens"

    def __init__(self, rng, thinks):
        """With `thinks`, reasoning comes before each call."""
        self._rng = rng
        self._thinks = thinks
        self.turns_left = rng.randint(3, 6)
        application = rng.randrange(APPLICATIONS)
        shared = random.Random(application)
        self._has_tools = application > 0
        self._system = markdown(shared, 400)
        self._description = markdown(shared, 90)
        self._schema = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}
        self._history = self._question()

    def body(self):
        body = {"model": MODEL_NAME, "temperature": 0, "stream": self._rng.random() < 0.5, **self._prompt()}
        body[self._limit_field] = self._rng.randint(1, MAX_OUTPUT_TOKENS)
        if body["stream"] and self.path in (CHAT, COMPLETIONS):
            body["stream_options"] = {"include_usage": True}
        return body | ({"tools": [self._tool()]} if self._has_tools and self.path != COMPLETIONS else {})

    def advance(self, reply):
        """Adds a call with its result, or else an answer that starts with the engine's own, and another question."""
        rng = self._rng
        self.turns_left = self.turns_left - 1 if reply.prompt_tokens < LAST_TURN_TOKENS else 0
        if self._has_tools and rng.random() < 0.6:
            arguments = {"path": source(rng, 30), "line": rng.randrange(1000)}
            thought = markdown(rng, 90) if self._thinks else ""
            added = self._call(f"call{self.turns_left}", thought, arguments, source(rng, 450))
        else:
            added = self._answer(reply.text + markdown(rng, 150)) + self._question()
        self._history = self._history + added

    def _question(self):
        texts = [markdown(self._rng, 350), source(self._rng, 200)]
        content = self._parts(texts) if self._rng.random() < 0.3 else texts[0]
        return [{"role": "user", "content": content}]

    def _parts(self, texts):
        return [{"type": "text", "text": text} for text in texts]

    def _answer(self, text):
        return [{"role": "assistant", "content": text}]


class Chat(Conversation):
    path = CHAT

    def _prompt(self):
        prompt = {"messages": [{"role": "system", "content": self._system}, *self._history]}
        return prompt | ({"reasoning_effort": "low"} if self._rng.random() < 0.2 else {})

    def _tool(self):
        function = {"parameters": self._schema, "name": TOOL, "description": self._description}
        return {"type": "function", "function": function}

    def _call(self, call_id, thought, arguments, result):
        call = {"id": call_id, "type": "function", "function": {"name": TOOL, "arguments": json.dumps(arguments)}}
        return [
            {"role": "assistant", "content": None, "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]


class Completions(Conversation):
    """One text that grows."""

    path = COMPLETIONS

    def _prompt(self):
        return {"prompt": "".join([self._system, *self._history])}

    def _question(self):
        return [markdown(self._rng, 350)]

    def _answer(self, text):
        return [text]

    def _call(self, call_id, thought, arguments, result):
        return [thought, json.dumps(arguments), result]


class Messages(Conversation):
    path = MESSAGES

    def _prompt(self):
        """vLLM drops a billing block, and SGLang keeps it."""
        billing = f"x-anthropic-billing-header: cch={int(self._rng.random() < 0.1)}"
        return {"messages": self._history, "system": self._parts([billing, self._system])}

    def _tool(self):
        return {"name": TOOL, "description": self._description, "input_schema": self._schema}

    def _call(self, call_id, thought, arguments, result):
        use = {"type": "tool_use", "id": call_id, "name": TOOL, "input": arguments}
        thinking = [{"type": "thinking", "thinking": thought, "signature": "s"}] if thought else []
        return [
            {"role": "assistant", "content": [*thinking, use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
        ]


class Responses(Conversation):
    path = RESPONSES
    _limit_field = "max_output_tokens"

    def _prompt(self):
        return {"input": self._history, "instructions": self._system}

    def _parts(self, texts):
        return [{"type": "input_text", "text": text} for text in texts]

    def _tool(self):
        return {"type": "function", "name": TOOL, "description": self._description, "parameters": self._schema}

    def _call(self, call_id, thought, arguments, result):
        reasoning = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]}
        return [
            *([reasoning] if thought else []),
            {"type": "function_call", "call_id": call_id, "name": TOOL, "arguments": json.dumps(arguments)},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]


BY_ROUTE = {kind.path: kind for kind in (Chat, Completions, Messages, Responses)}
