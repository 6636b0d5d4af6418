import json
import re

import msgspec
import pytest
import yaml

from router.config.reader import MAX_FILE_BYTES, parse_models
from router.config.schema import DnsSource, KubernetesSource, LeaseSource, LocalSource, PoolSpec
from worker.protocol.errors import RequestError

CLEAN = """version: 1
models:
  - name: chat
    source: org/model
    pins:
      - name: p
        prompt: |
          é 😀
          b
    pools:
      - name: blue
        urls: [http://a:1]
"""


def pool(text):
    return CLEAN.replace("urls: [http://a:1]", text)


def model(text):
    return CLEAN + f"    {text}\n"


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        ("# note\n---\n\n" + CLEAN + "\n---\n").replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("name: ", "name:\t").replace("chat", "chat\t# note"),
        CLEAN.replace("version: 1", 'version: "1"'),
        CLEAN + "redis:\nlisten: {}\nlimits: {drain_s: null}\n",
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        "x-a: &a {name: red, urls: [a:1/v1/]}\nx-b: &b {urls: [b]}\n" + pool("<<: [*a, *b]"),
    ],
)
def test_a_file_reads_the_same_however_it_was_written(read, data):
    assert read(data) == read(CLEAN)
    assert read(data).models[0].pins[0].prompt == "é 😀\nb\n"


@pytest.mark.parametrize("name", ["no", "1.10", "010", "1e3", "2025-01-01", "12:30", "True"])
def test_a_name_is_kept_as_written(read, name):
    [spec] = read(re.sub(r"name: \w+", f"name: {name}", model(f"revision: {name}"))).models
    assert {spec.name, spec.revision, spec.pools[0].name, spec.pins[0].name} == {name}


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        *((f"leases:{value}", {"leases": LeaseSource()}) for value in ("", " true", " {}", " Yes")),
        ("local: 2\n        leases: false", {"local": LocalSource(workers=2)}),
        ("local: {args: --dtype 'auto'}", {"local": LocalSource(args=("--dtype", "auto"))}),
        ("dns: Engines.example:80", {"dns": DnsSource(name="engines.example", port=80)}),
        ("kubernetes: engines", {"kubernetes": KubernetesSource(service="engines")}),
        ("kubernetes: {service: e, port: '80'}", {"kubernetes": KubernetesSource(service="e", port=80)}),
        ("kubernetes: {service: e, port: http}", {"kubernetes": KubernetesSource(service="e", port="http")}),
        ("urls: a:1, HTTP://B:2/v1", {"urls": ("http://a:1", "http://b:2")}),
    ],
)
def test_shorthands_read_as_the_long_form_and_survive_being_posted(read, text, fields):
    models = read(pool(text)).models
    assert models[0].pools == (PoolSpec(name="blue", **fields),)
    assert parse_models(msgspec.json.decode(msgspec.json.encode(models))) == models


def test_every_mistake_is_reported_once_with_its_line(problems):
    text = """version: 1
listen: {port: 70000}
models:
  - nme: chat
    policy: cache-awar
    pools:
      - 3
      - url: [a:1]
      - name: b
        urls: [a:1, ftp://x, a:1]
        urls: []
    rollout: {steps: [50, 10], step_s: 60s}
  - name: code
"""
    assert problems(text) == [
        "2: listen.port: must be a whole number (at least 0, at most 65,535), not '70000'",
        "4: models[0]: unknown key 'nme'; did you mean 'name'?",
        "5: models[0].policy: must be one of cache_aware, consistent_hash, least_load, longest_match, round_robin, "
        "not 'cache-awar'; did you mean 'cache_aware'?",
        "7: models[0].pools[0]: must be a mapping with keys such as name, weight, urls",
        "8: models[0].pools[1]: unknown key 'url'; did you mean 'urls'?",
        "10: models[0].pools[2].urls[1]: 'ftp://x' is not a server's URL; write it like http://127.0.0.1:8000, "
        "with no password",
        "10: models[0].pools[2].urls[2]: this worker is already listed as models[0].pools[2].urls[0] (line 10)",
        "11: the key 'urls' is repeated from line 10",
        "12: models[0].rollout.step_s: must be a number (at least 0, at most 1,000,000,000), not '60s'",
        "12: models[0].rollout.steps: must be percentages that rise and end at 100, like [10, 50, 100]",
        "13: models[1]: the key 'pools' is missing",
    ]


MISTAKES = [
    ("", "0: the file is empty"),
    ("- a", "1: the file is not a mapping"),
    ("version: 2\nfleets: []", "1: the file has version 2; this release reads version 1"),
    (CLEAN.replace("version: 1\n", ""), "1: the key 'version' is missing"),
    ("version: 1\nmodels: []", "2: models: needs at least one model"),
    ("version: 1\nmodels: [{name: a, pools: []}]", "2: .*needs at least one pool"),
    (CLEAN.replace("    source", "\tsource"), "4: .*indented with a tab"),
    (CLEAN.replace("    source", "\xa0\xa0\xa0\xa0source"), "5: .*line 4 has non-breaking"),
    (f"```yaml\n{CLEAN}```", "1: .*Markdown fence"),
    (CLEAN.replace("source: ", "source:"), "4: expected `key: value`"),
    (CLEAN.encode("latin-1", "replace"), "8: .*save it as UTF-8"),
    (CLEAN.replace("chat", "ch\x1bat"), "3: .*U\\+001B"),
    (CLEAN.replace("chat", "chat\u200b"), "3: .*cannot be seen"),
    (CLEAN.replace("chat", "!!python/name:os.system chat"), "3: tags are not supported"),
    (CLEAN + "---\n" + CLEAN, "14: a second document"),
    (CLEAN + "redis: {url: ${URL}}", "13: .*needs quotes"),
    (CLEAN + "x-a: &a [*a]", "13: this alias names no anchor"),
    (CLEAN + "policy: least_load", "13: unknown key 'policy'; it belongs under `models`"),
    (CLEAN + "listen: {port: 1, admin_port: 1}", "13: .*must differ"),
    (CLEAN + "sessions: {sources: [query:id]}", "13: .*header:NAME"),
    (CLEAN + "sessions: {sources: header:id, cookie: true}", "13: .*need a cookie:NAME"),
    (CLEAN + "  - {name: b, aliases: chat, pools: [urls: b]}", r"13: .*already used by models\[0\].name \(line 3\)"),
    (CLEAN + "      - {name: blue, urls: b}", "13: .*each pool needs its own name"),
    (CLEAN + "        weight: 0", "10: .*every pool has weight 0"),
    (CLEAN + "        weight: .nan", "13: .*must be a number"),
    (CLEAN + "        size: 1.5", "13: .*must be a whole number"),
    (CLEAN + "        leases:", "11: .*has urls and leases"),
    (pool("size: 1"), "11: .*needs a way to find its workers"),
    (pool("urls: []"), "12: .*at least one URL"),
    (pool("dns: engines"), "12: .*must be NAME:PORT"),
    (pool("dns: http://engines:80"), "12: .*no scheme"),
    (pool("kubernetes: ../secrets"), "12: .*must be a Kubernetes name"),
    (pool("leases:\n      - leases:"), "13: .*finds the same workers"),
    (pool("local: 1").replace("    source: org/model\n", ""), "11: .*needs a `source`"),
    (pool("local: {args: [--port=1]}"), "12: .*the router sets --port"),
    (pool("local: {args: [--cache-token, 1]}"), "12: .*did you mean --cache-tokens"),
    (pool("local: {args: [--cache-tokens, many]}"), "12: .*'many' is not a whole number"),
    (pool("local: {args: [--cache-tokens 1]}"), "12: .*two entries"),
    (pool("local: {args: [--threads, 1, 2]}"), "12: .*too many values"),
    (pool("local: {args: [--help]}"), "12: .*is not a flag"),
    (model("rollout: {steps: [10, 50]}"), "13: .*end at 100"),
    (model("rollout: {steps: []}"), "13: .*end at 100"),
    (CLEAN.replace("prompt", "promt"), "6: .*did you mean 'prompt'"),
    (CLEAN.replace("    pools", "      - {name: p, prompt: b}\n    pools"), "10: .*already used"),
    (CLEAN.replace("name: p", "name: p\n        model: other"), "6: .*not the one that it is listed under"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_named(problems, text, message):
    [found] = problems(text)
    assert re.match(message, found), found


def bomb(first, form):
    return f"x-0: &0 {first}\n" + "".join(f"x-{n + 1}: &{n + 1} {form % ', '.join([f'*{n}'] * 9)}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (MAX_FILE_BYTES + 1), "over the limit of 4 MiB"),
        ("[" * 1_000_000, "nest"),
        ("- " * 1_000_000, "nested too deeply"),
        ("x-0: &0 a\n" + "".join(f"x-{n + 1}: &{n + 1} [*{n}]\n" for n in range(100)), "nested too deeply"),
        (bomb("a", "[%s]"), "aliases written out"),
        (bomb("{a: b}", "{<<: [%s]}"), "aliases written out"),
        (f"a: &a {'x' * 1_000_000}\nb: [{'*a,' * 20}]", "aliases written out"),
        ("".join(f"k{n}: 1\n" for n in range(5000)), "stopped after 200 errors"),
    ],
    ids=range(8),
)
def test_a_file_past_a_limit_is_refused(problems, text, message):
    assert message in problems(text)[-1]


def test_variables_and_files_fill_in_scalars_but_not_pins_or_templates(read, tmp_path, monkeypatch):
    for name, value in {"PORT": "81", "URLS": "a:1,b:2", "KEY": "${PORT}: #x", "EMPTY": ""}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfabc\r\n")
    text = pool("urls: ${URLS}").replace("é 😀", "${PORT}") + "    chat_template: '${PORT} $${'\n"
    text += "listen:\n  port: ${PORT}\n  admin_port: 9${EMPTY:-0}\n  admin_token: ${file:token}\n"
    file = read(text + "workers:\n  api_key: a$b$${PORT}${KEY}\n  admin_token: ${EMPTY:-}\n")
    assert msgspec.to_builtins(file.listen) == {"port": 81, "admin_port": 90, "admin_token": "abc"}
    assert msgspec.to_builtins(file.workers) == {"api_key": "a$b${PORT}${PORT}: #x"}
    [spec] = file.models
    assert (spec.pins[0].prompt, spec.chat_template) == ("${PORT}\nb\n", "${PORT} $${")
    assert spec.pools[0].urls == ("http://a:1", "http://b:2")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("${UNSET_IN_TESTS}", "the variable UNSET_IN_TESTS is not set"),
        ("${file:missing}", "there is no file 'missing'"),
        ("${file:.}", "there is no file"),
        ("${A", "write ${NAME}"),
    ],
)
def test_a_reference_that_cannot_be_filled_is_named(problems, value, message):
    [found] = problems(CLEAN + f"listen:\n  admin_token: {value}")
    assert found.startswith(f"14: listen.admin_token: {message}")


@pytest.mark.parametrize(
    "text",
    [
        "        weight: ${SECRET}",
        "    policy: ${SECRET}",
        "      - urls: ${SECRET}:x",
        "      - urls: http://user:s3cret@a",
        "      - urls: http://a?key=s3cret",
        "      - dns: ${SECRET}/:x",
        "      - local:\n          args: --threads ${SECRET} --${SECRET}",
        "      - local: {args: [--threads, '${SECRET}']}",
        "      - local: {args: [--admin-tokn=s3cret, --admin-token s3cret, --admin-tokn s3cret]}",
        "sessions: {sources: '${SECRET}'}",
        "redis: s3cret",
        "redis: {url: 'redis://a', s3cret}",
        "workers: s3cret",
        *(f"workers: {{api_key:{value}}}" for value in ("s3cret", " *s3cret", " &s3cret ", " !s3cret ", " [s3cret]")),
        *(f"workers:\n  api_key: {value}" for value in ("'s3cret", "${s3cret!}", "a: s3cret", "@s3cret")),
    ],
)
def test_no_error_shows_a_secret(problems, monkeypatch, text):
    monkeypatch.setenv("SECRET", "s3cret")
    assert "s3cret" not in str(problems(CLEAN + text))


def test_paths_are_taken_from_the_files_folder_without_following_links(read, tmp_path):
    (tmp_path / "..data").mkdir()
    (tmp_path / "..data/t").touch()
    (tmp_path / "t").symlink_to("..data/t")
    text = pool("local: {args: --pin-file t}\n        source: ./..data")
    [spec] = read(text + "      - kubernetes: {service: e, token_file: later}\n    chat_template: t").models
    assert (spec.source, spec.pools[0].source) == ("org/model", str(tmp_path / "..data"))
    assert (spec.chat_template, spec.pools[0].local.args[1]) == (str(tmp_path / "t"),) * 2
    assert spec.pools[1].kubernetes.token_file == str(tmp_path / "later")


def test_bare_words_in_a_pin_mean_what_their_place_says(read):
    pin = """{name: q, messages: [{role: user, content: 1.10}], chat_template_kwargs: {think: no, day: 2025-01-01},
          tools: [{enum: [yes, no, 1, true], maximum: 1e3}], replicas: '2'}"""
    models = read(CLEAN.replace("    pools", f"      - {pin}\n    pools")).models
    pin = models[0].pins[1]
    assert (pin.messages[0]["content"], pin.chat_template_kwargs) == ("1.10", {"think": False, "day": "2025-01-01"})
    assert pin.replicas == 2
    assert pin.tools == [{"enum": ["yes", "no", 1, True], "maximum": 1000.0}]
    assert parse_models(msgspec.to_builtins(models)) == models


def test_posted_models_are_checked_but_never_expanded():
    posted = [{"name": "${HOME}", "source": ".", "pools": [{"urls": ["a:1"], "leases": None}]}]
    [spec] = parse_models(posted)
    assert (spec.name, spec.source, spec.pools[0].urls) == ("${HOME}", ".", ("http://a:1",))
    with pytest.raises(RequestError, match=r"already used by models\[0\].name\n.*already listed"):
        parse_models(posted * 2)


@pytest.mark.parametrize(
    "document", [None, {}, [], "a", [None], [{"name": "\ud800"}], [float("inf")], json.loads("[" * 99 + "]" * 99)]
)
def test_a_posted_document_of_another_shape_is_refused(document):
    with pytest.raises(RequestError, match="models"):
        parse_models(document)
