import pytest

from worker.net.redis_url import parse_redis_url
from worker.protocol.errors import SetupError


@pytest.mark.parametrize(
    ("url", "shown", "addresses", "db"),
    [
        ("redis://user:s3%2Fcret@host:1/2", "redis://host:1/2", [("host", 1)], 2),
        (" REDISS://[::1]?password=s3/cret&db=4\n", "rediss://[::1]", [("::1", 6379)], 4),
        ("unix://:s3%2Fcret@/run/a%20b.sock", "unix:///run/a%20b.sock", [("/run/a b.sock", 0)], 0),
        ("redis+sentinel://:s3%2Fcret@a,b:2/main/5", "redis+sentinel://a,b:2/main/5", [("a", 26379), ("b", 2)], 5),
        ("rediss+cluster://:s3%2Fcret@a:1,b/0", "rediss+cluster://a:1,b/0", [("a", 1), ("b", 6379)], 0),
    ],
)
def test_each_shape_is_read_and_shown_without_its_password(url, shown, addresses, db):
    parsed = parse_redis_url(url)
    assert (parsed.shown, repr(parsed), parsed.addresses) == (shown, shown, addresses)
    assert (parsed.server_options["password"], parsed.server_options["db"]) == ("s3/cret", db)
    assert parsed.sentinel_options["password"] is None


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:s3/cret@host", "percent-encode"),
        ("redis://:s3#cret@host", "percent-encode"),
        ("redis://user:1?s3cret@host", "only these options"),
        ("redis://user:s3cret", "must look like"),
        ("http://:s3cret@host", "must look like"),
        ("redis://:s3cret@a,b", "must look like"),
        ("redis://:s3cret@host:99999", "must look like"),
        ("unix://", "must look like"),
        ("redis://:s3cret@host/x", "a number as its database"),
        ("redis+cluster://:s3cret@host/1", "only database 0"),
        ("redis+sentinel://:s3cret@host", "the master's name"),
        ("redis://:s3cret@host?ssl_cert_reqs=none", "must start with rediss"),
        ("rediss://:s3cret@host?ssl_cert_reqs=maybe", "none, optional or required"),
        ("rediss://:s3cret@host?ssl_ca_certs=absent.pem", "cannot read absent.pem"),
        ("rediss://:s3cret@host?ssl_certfile=absent.pem", "ssl_certfile"),
    ],
)
def test_a_mistake_is_named_and_quotes_no_password(url, cause):
    with pytest.raises(SetupError, match=cause) as raised:
        parse_redis_url(url)
    assert "s3" not in str(raised.value) and "cret" not in str(raised.value)
