import json

import pytest

from worker.protocol.errors import SetupError
from worker.server.pin_file import read_pin_file

CLEAN = """version: 1
pins:
  - name: no
    messages:
      - role: system
        content: |
          é
          b
"""
MESSAGES = [{"role": "system", "content": "é\nb\n"}]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("---\n\n" + CLEAN + "\n\n").replace("\n", "\r\n").encode(),
        json.dumps({"version": 1, "pins": [{"name": "no", "messages": MESSAGES}]}, indent="\t").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "pins").write_bytes(data)
    [pin] = read_pin_file(tmp_path / "pins")
    assert (pin.name, pin.messages) == ("no", MESSAGES)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "version: 1"),
        (CLEAN.replace("version: 1", "version: 2"), "version 2"),
        (CLEAN.replace("messages", "Mesages"), "pin 1.*did you mean 'messages'"),
        (CLEAN.replace("role: system", "role: System"), "pin 1: the role of message 1"),
        (CLEAN + "    name: again\n", "line 9: the key 'name' is repeated"),
        (CLEAN + "  - {name: 'no', prompt: x}\n", "pin 2: the name 'no' is already used"),
        (CLEAN.replace("    messages", "\tmessages"), "line 4"),
        (CLEAN.replace("name: no", "name: “no”"), "pin 1: a value on line 3 is in curly quotes"),
        (CLEAN.replace("role", "“role”"), "line 5: a key is in curly quotes"),
        (CLEAN.replace("version: 1", "version: “1”"), "line 1: the version is in curly quotes"),
        (CLEAN + "      - role: user\n", "pin 1: the `content` of message 2 is empty or missing"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    (tmp_path / "pins").write_text(text)
    with pytest.raises(SetupError, match=cause):
        read_pin_file(tmp_path / "pins")


def test_a_bare_number_keeps_its_type_and_a_code_its_zeros(tmp_path):
    (tmp_path / "pins").write_text(CLEAN + "    tools: [0, -1, 1_000, 1.0, 1e3, 007, 0x10, 12:30, nan, 1e999]\n")
    [pin] = read_pin_file(tmp_path / "pins")
    assert json.dumps(pin.tools) == '[0, -1, 1000, 1.0, 1000.0, "007", "0x10", "12:30", "nan", "1e999"]'
