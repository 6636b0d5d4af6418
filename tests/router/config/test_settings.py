"""From flags, variables, a fleet file or a program's arguments to `RouterSettings`."""

import hashlib
from operator import attrgetter

import msgspec
import pytest
from msgspec import inspect

from router.cli.main import build_parser
from router.config.declaration import alternatives, fields_of
from router.config.fleet_file import FILE_KEYS, FleetFile
from router.config.own_settings import setting_digests
from router.config.router_settings import SETTINGS, RouterSettings
from router.config.setting_flags import flags_of, given_flags
from router.settings import read_settings, settings_without_flags
from worker.net.http import MAX_BODY_BYTES
from worker.protocol.errors import SetupError
from worker.protocol.pins import NamedPin

MODELS = "version: 1\nmodels: [{name: m, pools: [{urls: a}]}]\n"
NUMBERS = [
    name
    for name, field in SETTINGS.items()
    if field.setting.key and isinstance(alternatives(field.type)[0], inspect.IntType | inspect.FloatType)
]


@pytest.fixture
def settings_of(tmp_path):
    def settings_of(flags="", file=""):
        path = tmp_path / "fleet.yaml"
        path.write_text(MODELS + file)
        args = build_parser().parse_args(["router", *flags.split()])
        return read_settings(given_flags(args), RouterSettings(fleet_file=path))[0]

    return settings_of


@pytest.mark.parametrize("name", NUMBERS)
def test_a_flag_beats_its_variable_which_beats_the_file_which_beats_the_default(settings_of, monkeypatch, name):
    field = SETTINGS[name]
    flag = field.setting.flag
    value_in = attrgetter(name)
    default = int(field.default or 0)
    section, key = field.setting.key.split(".")
    file = f"{section}: {{{key}: {default + 1}}}"
    assert value_in(settings_of()) == field.default
    assert value_in(settings_of(file=file)) == default + 1
    monkeypatch.setenv("WARMROUTE" + flag[1:].replace("-", "_").upper(), str(default + 2))
    assert value_in(settings_of(file=file)) == default + 2
    assert value_in(settings_of(f"{flag} {default + 3}", file)) == default + 3


@pytest.mark.parametrize(
    ("flags", "variables", "file", "expected"),
    [
        ("", {}, "", (True, None)),
        ("--no-warming --no-stream-usage", {}, "workers: {warming: true, stream_usage: true}", (False, False)),
        ("", {}, "workers: {warming: false, stream_usage: true}", (False, True)),
        ("", {"NO_WARMING": "no", "NO_STREAM_USAGE": "no"}, "workers: {warming: no, stream_usage: no}", (True, False)),
        ("", {"STREAM_USAGE": "false"}, "workers: {stream_usage: true}", (True, False)),
    ],
)
def test_switches_turn_a_setting_on_and_off(settings_of, monkeypatch, flags, variables, file, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"WARMROUTE_{name}", value)
    settings = settings_of(flags, file)
    assert (settings.warming, settings.stream_usage) == expected


@pytest.mark.parametrize(
    ("flags", "file", "message"),
    [
        ("--stream-usage --no-stream-usage", "", "contradict each other"),
        ("--observe --policy cache-aware", "", "compares another policy"),
        ("--no-sessions", "sessions: {cookie: true}", "sessions are off"),
        ("--max-held-bytes 5", "limits: {max_body_bytes: 6}", "could never be held"),
        ("--isolate-tenants", "", "needs a way to tell them apart"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings_of, flags, file, message):
    with pytest.raises(SetupError, match=message):
        settings_of(flags, file)


def test_up_reads_no_variable_of_a_flag_that_it_lacks(monkeypatch):
    for name, value in {"DRAIN_S": "9", "MODEL": "a/b", "QUEUE_SIZE": "7"}.items():
        monkeypatch.setenv(f"WARMROUTE_{name}", value)
    assert given_flags(build_parser().parse_args(["up"]), for_up=True) == {"queue_size": 7}


def test_every_setting_can_be_given():
    assert [name for name, field in SETTINGS.items() if not (field.setting.key or flags_of(field.setting))] == []


def test_every_field_of_the_files_structs_is_declared():
    """The decoder would take a field without a `Setting` for an unknown key."""
    kinds = [getattr(kind, "item_type", kind) for field in FILE_KEYS.values() for kind in alternatives(field.type)]
    structs = {FleetFile} | {kind.cls for kind in kinds if isinstance(kind, inspect.StructType)} - {NamedPin}
    assert {struct: tuple(fields_of(struct)) for struct in structs} == {s: s.__struct_fields__ for s in structs}
    assert tuple(FILE_KEYS["models.pins"].setting.members) == NamedPin.__struct_fields__


def test_a_router_takes_by_default_the_largest_body_that_a_worker_does():
    assert RouterSettings().limits.max_body_bytes == MAX_BODY_BYTES


def test_the_json_that_routers_compare_keeps_its_spelling(read):
    file = read(
        "version: 1\n"
        "models: [{rollout: {step_s: 1}, pools: [{dns: 'a:1', weight: 5}], policy: least-load, name: m}]\n"
        "access: {open: false, isolate_tenants: true, tenant_header: t, tenants: [{burst: 2, name: a}]}\n"
        "limits: {drain_s: 120, queue_size: 0}\n"
        "workers: {warming: false}\n"
        "policies: {}\n"
    )
    assert msgspec.json.encode(file.models) == (
        b'[{"name":"m","policy":"least_load","pools":[{"weight":5.0,"dns":{"name":"a","port":1}}],'
        b'"rollout":{"step_s":1.0}}]'
    )
    texts = {
        "access": b'{"tenants":[{"name":"a","burst":2}],"tenant_header":"t","isolate_tenants":true,"open":false}',
        "limits.drain_s": b"120.0",
        "limits.queue_size": b"0",
        "workers.warming": b"false",
    }
    assert setting_digests(file) == {key: hashlib.sha256(text).hexdigest() for key, text in texts.items()}


def test_a_program_gives_values_by_their_flags_names_and_no_variable_is_read(monkeypatch, tmp_path):
    monkeypatch.setenv("WARMROUTE_SESSION_LIMIT", "1")
    monkeypatch.setenv("WARMROUTE_ADMIN_TOKEN", "")
    (path := tmp_path / "fleet.yaml").write_text(MODELS + "workers: {stream_usage: true, resume_streams: true}")
    given = {
        "worker_urls": ["a:1/v1"],
        "policy": "Least-Load",
        "queue_size": 0,
        "queue_timeout_s": 2,
        "worker_ca": path,
    }
    settings, _ = settings_without_flags(given, path)
    assert (settings.worker_urls, settings.policy, settings.worker_ca) == (["http://a:1"], "least_load", str(path))
    assert (settings.queue.size, settings.queue.wait_s, settings.sessions.limit) == (0, 2.0, 100_000)
    assert (settings.stream_usage, settings.resume_streams, settings.state_dir) == (False, False, None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("queue_sise", 1),
        ("queue_size", -1),
        ("queue_size", 1.5),
        ("queue_size", True),
        ("queue_timeout_s", float("nan")),
        ("feed_port", 70000),
        ("tokenizer", "remote"),
        ("fleet", "a b"),
        ("tenant_header", ""),
        ("api_keys", []),
        ("redis_url", 6379),
        ("worker_api_key", b"s3cret"),
        ("worker_urls", "a:1"),
        ("worker_urls", ["ftp://a"]),
        ("no_warming", "yes"),
    ],
)
def test_a_programs_argument_is_checked_as_its_flag_is(name, value):
    with pytest.raises(SetupError, match=rf"^{name}\b") as caught:
        settings_without_flags({name: value}, None)
    assert "s3cret" not in str(caught.value)
