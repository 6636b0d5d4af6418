"""Reads a scalar's text as the type that its field declares."""

from msgspec import inspect

from worker.files.text_values import text_to_bool, text_to_number
from worker.protocol.errors import SetupError

from .problems import Location


def read_scalar(text: str, kind: inspect.Type, where: Location) -> object:
    """Raises SetupError."""
    word = text.strip().lower()
    if isinstance(kind, inspect.StrType):
        return _text(text, kind)
    switch = text_to_bool(word)
    if isinstance(kind, inspect.BoolType) and switch is not None:
        return switch
    number = text_to_number(word)
    if isinstance(kind, inspect.IntType | inspect.FloatType) and number is not None and _fits(number, kind):
        return int(number) if isinstance(kind, inspect.IntType) else number
    hint = ""
    if isinstance(kind, inspect.LiteralType):
        if word.replace("-", "_") in kind.values:
            return word.replace("-", "_")
        hint = where.suggestion(word, map(str, kind.values))
    raise SetupError(f"must be {expected(kind)}, not {where.show(text)}{hint}")


def expected(kind: inspect.Type) -> str:
    """What an error says that a value of this type must be."""
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        limits = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
        bounds = [f"{words} {_number_text(bound)}" for words, bound in limits.items() if bound is not None]
        noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
        return f"{noun} ({', '.join(bounds)})" if bounds else noun
    if isinstance(kind, inspect.LiteralType):
        return "one of " + ", ".join(map(str, kind.values))
    if isinstance(kind, inspect.StructType):
        return "a mapping with keys such as " + ", ".join(field.name for field in kind.fields[:3])
    if isinstance(kind, inspect.DictType):
        return "a mapping of names to values"
    if isinstance(kind, inspect.VarTupleType):
        return "a list, with `- ` before each entry"
    return "true or false" if isinstance(kind, inspect.BoolType) else "text"


def _number_text(bound: float) -> str:
    return f"{bound:,.10g}" if isinstance(bound, float) else f"{bound:,}"


def _fits(value: float, kind: inspect.IntType | inspect.FloatType) -> bool:
    return (
        abs(value) <= 1 << 53  # beyond this, a float no longer holds every whole number
        and (value.is_integer() or isinstance(kind, inspect.FloatType))
        and (kind.ge is None or value >= kind.ge)
        and (kind.gt is None or value > kind.gt)
        and (kind.le is None or value <= kind.le)
        and (kind.lt is None or value < kind.lt)
    )


def _text(text: str, kind: inspect.StrType) -> str:
    if len(text) < (kind.min_length or 0):
        raise SetupError("must not be empty")
    if kind.max_length is not None and len(text) > kind.max_length:
        raise SetupError(f"must have at most {kind.max_length} characters")
    return text
