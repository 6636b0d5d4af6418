"""Calls servers and commands, and writes down as facts all that a client could rely on."""

import json
import re
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

from tests.compat.facts import metric_facts, shape_facts

# The tours are deterministic in these fields and headers, so their values are compared. Of the rest, only the types.
EXACT_FIELDS = frozenset(
    """
    actual best_effort block_hashes block_size breaker cached_tokens cached_tokens_details capacity_blocks
    capacity_tokens code completion_tokens content count coverage drained engine finish_reason fingerprint hit_tokens
    host_capacity_blocks index max_model_len miss_tokens object ok origin outcome param pinned pinned_blocks
    prefix_hash prompt_tokens rank redis removed replicas revision role state success token token_ids tokens
    total_tokens type version
    """.split()
)
EXACT_HEADERS = re.compile(r"x-warmroute-.*|content-type")
TRANSPORT_HEADERS = frozenset({"connection", "content-length", "date", "server", "transfer-encoding"})

# A client that kept a router's cookie would put all later requests into that session.
_http = httpx.Client(
    timeout=120,
    trust_env=False,
    limits=httpx.Limits(max_keepalive_connections=0),
    cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
)


class Transcript:
    """The facts of one tour. `called` has each (server, "METHOD /path") that succeeded, and each command."""

    def __init__(self):
        self.facts = set()
        self.called = set()
        self.headers = set()  # sent or received
        self.metrics_text = ""

    def note(self, subject, facts):
        self.facts.update(f"{subject}: {fact}" for fact in facts)

    def client(self, server, url, headers=None):
        return Client(self, server, url, headers or {})

    def command(self, version, *arguments, case="", variables=None, exact=()):
        """Runs a command, and notes its exit status, and its JSON if it was asked for that."""
        done = version.run(*arguments, variables=variables)
        name = " ".join(arguments[:2]) if arguments[0] == "pin" else arguments[0]
        subject = f"warmroute {name}" + (f" ({case})" if case else "")
        self.note(subject, [f"exits with {done.returncode}"])
        if done.returncode == 0:
            self.called.add(("warmroute", name))
        if "--json" in arguments and done.stdout:
            self.note(subject, shape_facts(json.loads(done.stdout), exact=exact))
        return done


class Client:
    """Calls one port. `case` tells apart several calls of one route."""

    def __init__(self, transcript, server, url, headers):
        self._transcript = transcript
        self._server = server
        self._url = url
        self._headers = headers

    def call(self, route, body=None, *, case="", headers=None, exact=EXACT_FIELDS, **path_fields):
        """`route` is as the docs write it, such as "GET /requests/{id}", and `path_fields` fill it in."""
        method, path = route.format(**path_fields).split()
        sent = self._headers | (headers or {})
        content = body if isinstance(body, bytes) else None
        document = None if content else body
        reply = _http.request(method, self._url + path, json=document, content=content, headers=sent)
        self._note(route, case, reply, _documents(reply), exact)
        self._transcript.headers.update(name.lower() for name in sent)
        return reply

    def metrics(self, case=""):
        text = self.call("GET /metrics", case=case).text
        self._transcript.metrics_text += text
        self._transcript.note(f"{self._server} metrics {case}".strip(), metric_facts(text))

    def feed(self, route, until, *, case="", meanwhile=lambda: None, **path_fields):
        """Reads `/cache/events` up to the first message of the type `until`."""
        messages = []
        with _http.stream("GET", self._url + route.format(**path_fields).split()[1], headers=self._headers) as reply:
            meanwhile()
            for line in reply.iter_lines():
                messages.append(json.loads(line))
                if messages[-1].get("type") in (until, None):
                    break
        self._note(route, case, reply, [(f"<{each.get('type')}>", each) for each in messages], EXACT_FIELDS)

    def _note(self, route, case, reply, documents, exact):
        facts = [f"answers {reply.status_code}"]
        for name, value in reply.headers.items():
            if EXACT_HEADERS.fullmatch(name):
                facts.append(f"has the header {name}: {value.partition(';')[0]}")
            elif name not in TRANSPORT_HEADERS:
                facts.append(f"has the header {name}")
        for path, document in documents:
            facts += shape_facts(document, path, exact)
        self._transcript.note(f"{self._server} {route}" + (f" ({case})" if case else ""), facts)
        self._transcript.headers.update(reply.headers)
        if reply.is_success:
            self._transcript.called.add((self._server, route.partition("?")[0]))


def _documents(reply):
    """The JSON in a reply, each with the start of its fields' paths."""
    kind = reply.headers.get("content-type", "")
    if kind.startswith("application/json"):
        return [("", reply.json())]
    events = re.findall(r"^data: (.*)", reply.text, re.M) if kind.startswith("text/event-stream") else []
    return [("<done>", None) if event == "[DONE]" else ("<event>", json.loads(event)) for event in events]
