import pytest

from worker.protocol.feed import Change, FeedError, Status, decode_message, encode_message
from worker.protocol.hashing import unpack_hashes
from worker.protocol.redis_layout import FleetKeys, feed_name

CHANGE = b'{"type":"change","version":1,"epoch":"e","seq":7,"device":"AQAAAAAAAAA=","host":"","gone":"","reset":false}'
STATUS = (
    b'{"type":"status","version":1,"epoch":"e","seq":7,"worker":{"id":"a","url":"http://a:1","models":["m"],'
    b'"block_size":16,"capacity_tokens":64},"load":{"waiting":1}}'
)


def test_version_1_messages_stay_readable():
    change, status = decode_message(CHANGE), decode_message(STATUS)
    assert isinstance(change, Change) and list(unpack_hashes(change.device)) == [1]
    assert decode_message(encode_message(change)) == change
    assert isinstance(status, Status) and (status.worker.block_size, status.load.waiting) == (16, 1)


def test_unknown_fields_and_types_are_skipped():
    assert decode_message(CHANGE[:-1] + b',"later":[1]}') == decode_message(CHANGE)
    assert decode_message(b'{"type":"later","version":1}') is None


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CHANGE.replace(b'"version":1', b'"version":2'), "format version 2"),
        (CHANGE.replace(b"AQAAAAAAAAA=", b"AQ=="), "8 bytes"),
        (STATUS.replace(b":16", b":-1"), "block_size"),
        (STATUS.replace(b":16", b":%d" % 2**40), "block_size"),
        (STATUS.replace(b":64", b":%d" % 10**400), "capacity_tokens"),
        (STATUS.replace(b":64", b':64,"ranks":0'), "ranks"),
        (STATUS.replace(b":64", b':64,"rank":-1'), "rank"),
        (STATUS.replace(b'"id":"a"', b'"id":""'), "id"),
        (STATUS.replace(b'"waiting":1', b'"running":%d' % 10**400), "running"),
        (STATUS.replace(b'"waiting":1', b'"waiting":-1'), "waiting"),
        (STATUS.replace(b'"waiting":1', b'"prefill_s":1e300'), "prefill_s"),
        (CHANGE.replace(b":7", b":%d" % 2**64), "seq"),
        (CHANGE[:30], "malformed"),
        (b"\xff", "malformed"),
    ],
)
def test_an_unreadable_message_names_its_fault(data, cause):
    with pytest.raises(FeedError, match=cause):
        decode_message(data)


def test_an_id_cannot_change_the_shape_of_its_keys():
    assert FleetKeys().feed(feed_name("a}:lease {b")).blocks == "warmroute:v1:{a%7D%3Alease%20%7Bb/0}:blocks"
