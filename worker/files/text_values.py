"""Reads a boolean or a number that a user has typed. It imports no third-party library, for `--help`."""

import math
from configparser import ConfigParser


def text_to_bool(text: str) -> bool | None:
    """For true, yes, on and 1, or false, no, off and 0, in any letter case. None for any other text."""
    return ConfigParser.BOOLEAN_STATES.get(text.strip().lower())


def text_to_number(text: str) -> float | None:
    """For a finite decimal number, such as 12, 0.5, 1_000 or 1e3. None for any other text."""
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
