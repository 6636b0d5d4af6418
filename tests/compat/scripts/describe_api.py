"""Prints, as JSON, the signatures of the calls named in the arguments, and what the Python API gives for fixed input.

Usage: describe_api.py MODEL CALL...
"""

import functools
import inspect
import json
import sys

import msgspec
import warmroute

TEXTS = [
    "Name three rivers.",
    "Steps:\n\n1. Open it",
    "def area(r):\n    return pi * r ** r\n",
    "Grüße, 世界 🙂",
    " It costs 1234.50, doesn't it? ",
]
CHATS = {
    "one turn": {"messages": [{"role": "user", "content": "Name three rivers."}]},
    "a system prompt and parts": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Hello"}, {"type": "text", "text": "again"}]},
        ]
    },
    "an open reply": {
        "messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good"}],
        "add_generation_prompt": False,
        "continue_final_message": True,
    },
}
PROMPT = list(range(1000, 1040))


def signature(call):
    function = functools.reduce(getattr, call.split("."), warmroute)
    return [
        {
            "name": parameter.name,
            "by_position": parameter.kind is not parameter.KEYWORD_ONLY,
            "by_keyword": parameter.kind is not parameter.POSITIONAL_ONLY,
            "default": None if parameter.default is parameter.empty else repr(parameter.default),
        }
        for parameter in inspect.signature(function).parameters.values()
    ]


def error_of(function, *arguments):
    try:
        function(*arguments)
    except warmroute.RequestError:
        return "RequestError"
    except warmroute.SetupError:
        return "SetupError"
    return None


def hashes():
    scopes = {"plain": {}, "salt": {"salt": "sél"}, "adapter": {"adapter": "a"}, "both": {"salt": "s", "adapter": "a"}}
    found = {name: warmroute.block_hashes(PROMPT, **scope) for name, scope in scopes.items()}
    found["blocks of 7"] = warmroute.block_hashes(PROMPT, 7)
    found["formatted"] = [warmroute.format_hash(each) for each in (1, 2**64 - 1)]
    return found


def engine_results(model):
    engine = warmroute.Engine.load(model, block_size=8, cache_tokens=128, device="cpu", threads=1)
    engine.generate(PROMPT[:20], 1, salt="s")
    generated = engine.generate(PROMPT, 4, salt="s")
    results = {
        "generate": {"tokens": generated.tokens, "cached_tokens": generated.cached_tokens},
        "lookup": engine.lookup(PROMPT, salt="s"),
        "request_blocks": engine.request_blocks(generated.request_id),
        "request_blocks of a stranger": engine.request_blocks("unknown"),
        "cached_blocks": sorted(engine.cached_blocks().blocks, key=lambda block: block.hash),
        "cached_blocks has a next page": engine.cached_blocks(limit=1).next is not None,
        "eviction_order": engine.eviction_order(),
        "stats": engine.stats(),
        "too long a prompt": error_of(engine.generate, PROMPT * 10, 1),
    }
    engine.close()
    return results


def main(model, *calls):
    bodies = {repr(text): {"prompt": text} for text in TEXTS} | CHATS
    report = {
        "names": [name for name in warmroute.__all__ if getattr(warmroute, name)],
        "signatures": {call: signature(call) for call in calls},
        "tokens": {name: list(warmroute.prompt_tokens(model, body)) for name, body in bodies.items()},
        "hashes": hashes(),
        "engine": engine_results(model),
        "errors": {
            "a body with no prompt": error_of(warmroute.prompt_tokens, model, {}),
            "a folder with no model": error_of(warmroute.Engine.load, sys.prefix),
        },
    }
    print(json.dumps(msgspec.to_builtins(report, enc_hook=vars)))


main(*sys.argv[1:])
