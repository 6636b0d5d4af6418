import pytest

from router.cli.main import main
from worker.net.redis_link import RedisLink
from worker.net.redis_url import parse_redis_url
from worker.protocol.errors import SetupError


@pytest.mark.parametrize(
    ("url", "shown", "addresses", "db"),
    [
        ("redis://user:s3%2Fcret@host:1/2", "redis://host:1/2", [("host", 1)], 2),
        (" REDISS://[::1]?password=s3/cret&db=4\n", "rediss://[::1]", [("::1", 6379)], 4),
        ("unix://:s3%2Fcret@/run/a%20b.sock", "unix:///run/a%20b.sock", [("/run/a b.sock", 0)], 0),
        ("redis+sentinel://:s3%2Fcret@a,b:2/main/5", "redis+sentinel://a,b:2/main/5", [("a", 26379), ("b", 2)], 5),
        ("valkeys://:s3%2Fcret@host/3?ssl_cert_reqs=CERT_NONE", "valkeys://host/3", [("host", 6379)], 3),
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
        RedisLink(url)
    assert "s3" not in str(raised.value) and "cret" not in str(raised.value)


def test_a_plus_is_a_plus():
    parsed = parse_redis_url("redis+sentinel://a/main?sentinel_password=Zm9v+YmFy&password=a+b%26c%20d")
    assert (parsed.sentinel_options["password"], parsed.server_options["password"]) == ("Zm9v+YmFy", "a+b&c d")


def test_tuning_options_are_named_and_reach_no_connection(caplog):
    url = RedisLink("rediss://host?socket_timeout=5&decode_responses=true&ssl_cert_reqs=CERT_NONE").url
    assert "sets decode_responses, socket_timeout, which warmroute ignores" in caplog.text
    assert url.server_options == parse_redis_url("rediss://host?ssl_cert_reqs=none").server_options


@pytest.mark.parametrize(
    ("url", "status", "said"),
    [
        ("redis://:s3/cret@host", 1, "percent-encode"),
        ("redis://:s3cret@host?sokcet_timeout=5", 1, "only these options"),
        ("redis+cluster://:s3cret@host/1", 1, "only database 0"),
        ("redis://:s3cret@host?socket_timeout=5", 0, "sets socket_timeout"),
        ("rediss://:s3cret@host?ssl_ca_certs=absent.pem", 0, "would not start here: cannot read absent.pem"),
        ("valkey://:s3cret@host", 0, "is valid"),
    ],
)
def test_check_reads_a_url_as_the_router_does(tmp_path, capsys, url, status, said):
    path = tmp_path / "fleet.yaml"
    path.write_text(f"version: 1\nredis: '{url}'\nmodels: [{{name: m, pools: [urls: a]}}]\n")
    assert main(["check", str(path)]) == status
    printed = "".join(capsys.readouterr())
    assert said in printed and "cret" not in printed
