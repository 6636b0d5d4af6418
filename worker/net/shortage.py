"""Tells a failure that is this process's own lack of resources from one that says something about its peer."""

import errno
import socket

_SHORTAGES = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL})
_MAX_DEPTH = 16


def is_own_shortage(error: BaseException) -> bool:
    """Whether `error`, or what caused it, is a lack of file descriptors, buffers, memory or local ports."""
    return _is_shortage(error, _MAX_DEPTH)


def _is_shortage(error: BaseException | None, depth: int) -> bool:
    if error is None or depth == 0:
        return False
    if isinstance(error, BaseExceptionGroup):
        # One error for each address of a name. A host without IPv6 gives EADDRNOTAVAIL for ::1, so a refusal on
        # any other address is the peer's answer.
        return all(_is_shortage(each, depth - 1) for each in error.exceptions)
    if isinstance(error, socket.gaierror):
        return error.errno == socket.EAI_MEMORY
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _SHORTAGES
    # httpx and redis-py raise their own types while they handle the system's error.
    return _is_shortage(error.__cause__ or error.__context__, depth - 1)
