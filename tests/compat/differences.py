"""The one place where the current version is allowed to differ from the release.

When a test reports a lost fact and the change is meant, describe it in CHANGELOG.md and add an entry here.
An entry fails its test once the difference is gone. Additions need no entry.
"""

from typing import NamedTuple


class Difference(NamedTuple):
    test: str  # the name of the test that sees it, as pytest prints it
    fact: str  # how the lost facts start, as that test prints them
    changelog: str  # words that CHANGELOG.md must contain


GUARDED_TOUR = "test_a_tour_finds_all_that_it_found_in_the_release[guarded_router]"
DELIBERATE = [
    # The tokenizer is built as transformers builds it for vLLM. The release split text as tokenizer.json says.
    Difference("test_prompts_have_the_same_tokens", r"'Steps:\n\n1. Open it' has the tokens", r"Steps:\n\n1. Open it"),
    Difference(
        "test_every_variable_with_a_rule_is_read_and_refused_by_name", "WARMROUTE_POLICY is read", "MODULE:CLASS"
    ),
    # It is no longer required, since a pool may follow an InferencePool instead.
    Difference(
        "test_every_key_keeps_its_types_default_and_range", ".models[].pools[].kubernetes requires", "InferencePool"
    ),
    Difference(GUARDED_TOUR, 'the JSON log of a request: [].tenant = "default"', "Each bare key"),
    Difference(GUARDED_TOUR, "toward the engine, with key-2: cache_salt: tenant:default:", "Each bare key"),
    *(
        Difference(
            GUARDED_TOUR,
            f"inference POST /v1/completions ({name}): has the header x-warmroute-worker: ",
            "holds an alias",
        )
        for name in (
            "a new session",
            "a stream with key-1",
            "a stream with key-2",
            "its cookie",
            "the first turn by x-user",
            "the second turn by x-user",
        )
    ),
    *(
        Difference("test_every_key_keeps_its_types_default_and_range", f".{key} has the maximum", "no upper bound")
        for key in (
            "limits.max_body_bytes",
            "limits.max_held_bytes",
            "limits.max_requests",
            "limits.queue_size",
            "sessions.limit",
        )
    ),
]


def problems(test, released_facts, current_facts, deliberate):
    """A line for each fact that is lost without an entry, and for each entry that explains nothing."""
    lost = sorted(set(released_facts) - set(current_facts))
    allowed = tuple(difference.fact for difference in deliberate if difference.test == test)
    lines = [f"no longer true: {fact}" for fact in lost if not fact.startswith(allowed)]
    for start in allowed:
        if not any(fact.startswith(start) for fact in lost):
            lines.append(f"no longer a difference, so remove its entry: {start}")
    return lines
