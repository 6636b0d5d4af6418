import errno
import socket

import pytest

from worker.net.shortage import is_own_shortage


def wrapped(cause: BaseException) -> Exception:
    error = ConnectionError("All connection attempts failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL])
def test_a_shortage_is_found_under_a_librarys_own_errors(number):
    assert is_own_shortage(wrapped(wrapped(OSError(number, "short"))))


@pytest.mark.parametrize(
    "error", [ConnectionRefusedError(errno.ECONNREFUSED, "refused"), TimeoutError(), socket.gaierror(-2, "no name")]
)
def test_what_the_peer_did_is_no_shortage(error):
    assert not is_own_shortage(wrapped(error))


def test_a_refusal_on_one_address_counts_although_another_could_not_be_tried():
    no_ipv6 = OSError(errno.EADDRNOTAVAIL, "cannot assign")
    refused = OSError(errno.ECONNREFUSED, "refused")
    assert not is_own_shortage(wrapped(ExceptionGroup("attempts", [no_ipv6, refused])))
    assert is_own_shortage(wrapped(ExceptionGroup("attempts", [no_ipv6, OSError(errno.EMFILE, "full")])))
