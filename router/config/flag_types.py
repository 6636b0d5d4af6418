"""Converts a flag's text to its value. Each converter raises ArgumentTypeError with what to change."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable

from worker.files.text_values import text_to_number
from worker.net.secrets import check_secret
from worker.protocol.errors import SetupError

MAX_DIGITS = 18  # so that every whole number fits 64 bits


def whole(low: int, high: float = math.inf) -> Callable[[str], int]:
    def convert(text: str) -> int:
        digits = text.replace("_", "").replace(",", "")
        is_whole = digits.isascii() and digits.isdigit() and len(digits) <= MAX_DIGITS
        if is_whole and low <= int(digits) <= high:
            return int(digits)
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ArgumentTypeError(f"{text!r} is not a whole number {bounds}")

    return convert


def number(low: float, high: float = 1e9) -> Callable[[str], float]:
    def convert(text: str) -> float:
        value = text_to_number(text)
        if value is None or not low <= value <= high:
            raise ArgumentTypeError(f"{text!r} is not a number from {low:g} to {high:g}")
        return value

    return convert


def number_above(low: float, high: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        value = text_to_number(text)
        if value is None or not low < value <= high:
            raise ArgumentTypeError(f"{text!r} is not a number above {low:g} and up to {high:g}")
        return value

    return convert


def worker_id(text: str) -> str:
    if not (text.isprintable() and 0 < len(text) <= 128):
        raise ArgumentTypeError("must be 1 to 128 printable characters")
    return text


def fleet_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", text, re.ASCII):
        raise ArgumentTypeError("must be 1 to 64 letters, digits, _, . and -")
    return text


def checked(check: Callable[[str], str]) -> Callable[[str], str]:
    """For a check that the fleet file shares, and that raises SetupError."""

    def convert(text: str) -> str:
        try:
            return check(text)
        except SetupError as error:
            raise ArgumentTypeError(str(error)) from None

    return convert


secret = checked(check_secret)


def keyword(text: str) -> str:
    """One of a flag's choices, which may be written in any letter case, and with hyphens."""
    return text.lower().replace("-", "_")
