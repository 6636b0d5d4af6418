"""Makes JSON fit for the YAML parser, which unlike JSON's parsers gives the line of each value."""

import json
import re

_ESCAPE_OR_ODD = re.compile(
    r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\.|[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]",
)


def as_yaml(text: str) -> str:
    """JSON is YAML but for its tabs and a few characters in strings, which are respelled on the same lines."""
    if _is_json(text):
        return _ESCAPE_OR_ODD.sub(_yaml_escape, text.replace("\t", " "))
    return text


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _yaml_escape(match: re.Match[str]) -> str:
    if len(match[0]) == 2:
        return match[0]
    character = json.loads(f'"{match[0]}"')
    return f"\\U{ord(character):08x}"
