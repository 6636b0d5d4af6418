"""Errors for a body whose tokens cannot be known here, although a stock engine may well serve it."""

from ..protocol.errors import RequestError

NOT_RENDERABLE = "not_renderable"


class OwnLimitError(RequestError):
    """A refusal by our own worker that a stock engine need not share. For that engine it becomes `not_renderable`."""


def not_renderable(message: str, param: str | None) -> RequestError:
    return RequestError(message, code=NOT_RENDERABLE, param=param)


def unknown_kind(where: str) -> RequestError:
    return not_renderable(f"`{where}` is of a kind that only the engine can render.", where)
