import tracemalloc

import pytest

from worker.net.http import parse_object
from worker.protocol.errors import RequestError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_body_is_read_without_being_copied(encoding):
    body = ('{"prompt": "é"}' + " " * 1_000_000).encode(encoding)
    tracemalloc.start()
    try:
        fields = parse_object(body)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert fields == {"prompt": "é"}
    assert peak_bytes < len(body) / 10


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32"])
def test_a_body_in_another_encoding_is_refused_by_name(encoding):
    with pytest.raises(RequestError, match=f"looks like {encoding.upper()}, and must be UTF-8"):
        parse_object("{}".encode(encoding))
