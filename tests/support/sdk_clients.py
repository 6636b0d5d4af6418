"""Reads a reply on any generation route as a program on OpenAI's or Anthropic's SDK does."""

import anthropic
import openai

from tests.support.speaking import CHAT, COMPLETIONS, MESSAGES, RESPONSES

SDK_ERRORS = (openai.APIError, anthropic.APIError)


async def said(url, path, body, key="none"):
    """The reply's text."""
    stream = body.get("stream")
    if path == MESSAGES:
        async with anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0) as client:
            reply = await client.messages.create(**body)
            if not stream:
                return "".join(block.text for block in reply.content if block.type == "text")
            deltas = [event.delta async for event in reply if event.type == "content_block_delta"]
            return "".join(delta.text for delta in deltas if delta.type == "text_delta")
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key=key, max_retries=0) as client:
        if path == RESPONSES:
            reply = await client.responses.create(**body)
            if not stream:
                return reply.output_text
            return "".join([event.delta async for event in reply if event.type == "response.output_text.delta"])
        reply = await (client.chat.completions if path == CHAT else client.completions).create(**body)
        choices = [each async for chunk in reply for each in chunk.choices] if stream else reply.choices
        if path == COMPLETIONS:
            return "".join(each.text for each in choices)
        return "".join((each.delta if stream else each.message).content or "" for each in choices)
