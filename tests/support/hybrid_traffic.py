"""Chats that share long system prompts and return for more turns, as token ids."""

import random

SYSTEM_TOKENS = 330
CONTEXT_TOKENS = 700


def hybrid_prompts(count, open_chats=5):
    """First three chats under one system prompt, a second turn and a repeat; then turns, edits and new chats."""
    rng = random.Random(0)

    def text(length):
        return rng.choices(range(10, 100), k=length)

    systems = [text(SYSTEM_TOKENS), text(SYSTEM_TOKENS - 10)]
    chats = [systems[0] + text(170) for _ in range(3)]
    prompts = [*chats, chats[0] + text(70), chats[1]]
    while len(prompts) < count:
        chat = chats.pop(rng.randrange(len(chats))) if len(chats) >= open_chats else None
        if chat is None or len(chat) > CONTEXT_TOKENS - 100:
            chat = rng.choice(systems) if rng.random() < 0.8 else text(20)
        elif rng.random() < 0.2:
            chat = chat[: rng.randrange(len(chat))]
        chats.append(chat + text(rng.randrange(10, 100)))
        prompts.append(chats[-1])
    return prompts


def completion(prompt):
    return {"model": "smol", "prompt": prompt, "max_tokens": 4, "ignore_eos": True, "temperature": 0}


def cached_tokens(reply):
    """SGLang leaves out the details of a miss."""
    assert reply.is_success, reply.text
    return (reply.json()["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
