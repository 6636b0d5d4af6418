import msgspec
import pytest

from router.replication.pin_store import PIN_VERSION, FleetPin
from router.warmup.pin_copies import pin_label
from worker.protocol.errors import RequestError
from worker.protocol.pins import parse_pin
from worker.protocol.versioned import decode_versioned

SYSTEM = {"role": "system", "content": "Be brief."}
CALLS = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user"},
        {"role": "user", "contnet": "a"},
        {"role": "user", "tool_calls": CALLS},
        {"role": "assistant", "tool_calls": []},
        *({"role": "user", "content": content} for content in (None, "", " \n", [], [{"type": "text", "text": ""}])),
    ],
)
def test_a_message_without_content_is_refused(message):
    with pytest.raises(RequestError, match="the `content` of message 2 is empty or missing"):
        parse_pin({"name": "p", "messages": [SYSTEM, message]})


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "tool_calls": CALLS},
        {"role": "assistant", "content": None, "tool_calls": CALLS},
        {"role": "user", "content": [{"type": "text", "text": ""}, {"type": "text", "text": "a"}]},
    ],
)
def test_tool_calls_or_any_text_are_enough(message):
    assert parse_pin({"name": "p", "messages": [SYSTEM, message]}).messages == [SYSTEM, message]


def test_a_stored_pin_without_content_opens_and_a_worker_takes_it():
    messages = [SYSTEM, {"role": "user", "content": ""}]
    stored = msgspec.json.encode({"pin": {"name": "p", "messages": messages}, "version": 1})
    pin = decode_versioned(stored, FleetPin, PIN_VERSION)
    sent = msgspec.to_builtins(pin.pin) | {"name": pin_label(pin)}
    assert parse_pin(sent).messages == messages
