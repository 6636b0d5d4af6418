import copy
from itertools import pairwise

import pytest

from tests.fixtures.engine_bodies import ANTHROPIC_TOOLS, BILLING, HI, item, say, text
from worker.rendering.stable_text import stable_text

MARK = {"cache_control": item("ephemeral")}


def coding_turn(turn):
    """Its billing line changes, its cache marks move, and it has loaded one more deferred tool."""
    messages = []
    for earlier in range(turn):
        found = item("tool_result", tool_use_id=f"c{earlier}", content=[item("tool_reference", tool_name="t")])
        messages += [say("user", f"Step {earlier}"), say("assistant", [item("tool_use", id=f"c{earlier}")])]
        messages.append(say("user", [found | MARK if earlier == turn - 1 else found]))
    deferred = [{"name": f"t{index}", "input_schema": {}, "defer_loading": True} for index in range(turn)]
    return {
        "messages": [*messages, say("user", [text(f"Step {turn}", **MARK)])],
        "system": [text(f"{BILLING}{turn}"), text("You write code", **MARK)],
        "tools": [*deferred, *ANTHROPIC_TOOLS],
        "metadata": {"turn": turn},
    }


def test_a_coding_clients_later_turn_begins_with_the_one_before():
    for earlier, later in pairwise(stable_text(coding_turn(turn)) for turn in range(8)):
        assert later.startswith(earlier.removesuffix(b"]]"))
        assert len(later) > len(earlier)


def test_tools_and_the_system_prompt_come_first_and_the_body_is_left_alone():
    body = coding_turn(2)
    stable = stable_text(body)
    assert stable.index(b"Tags") < stable.index(b"You write code") < stable.index(b"Step 0")
    assert body == coding_turn(2)


def test_a_billing_line_is_dropped_from_a_chat_and_the_rest_of_its_message_is_kept():
    def chat(system):
        return stable_text({"messages": [say("system", system), HI]})

    assert chat(f"{BILLING}\nBe brief") == chat("Be brief") != chat(f"{BILLING}\nBe kind")


@pytest.mark.parametrize("name", ["tools", "system", "instructions", "messages", "input", "prompt"])
@pytest.mark.parametrize("junk", [7, "text", [None, [1]], [{"type": "text", "text": 7, "content": {}}], {"a": 1}])
def test_any_value_in_any_member_enters_the_text(name, junk):
    assert stable_text({name: copy.deepcopy(junk)}) != stable_text({})
