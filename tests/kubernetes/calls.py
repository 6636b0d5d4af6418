"""Calls to a router in a sandbox."""

import json

from tests.support.processes import http, wait_for


def chat(topic, **fields):
    system = f"You answer questions about {topic}. " + "Be brief, be exact, and name your sources. " * 30
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hello"}]
    return {"model": "chat", "messages": messages, "max_tokens": 2} | fields


class Gateway:
    def __init__(self, address, token):
        self.url, self.admin_url = f"http://{address}:30000", f"http://{address}:29000"
        self._headers = {"Authorization": f"Bearer {token}"}

    def get(self, path):
        return http.get(self.admin_url + path, headers=self._headers).raise_for_status().json()

    def add_pin(self, name):
        body = {"name": name, "messages": chat(name)["messages"][:1]}
        http.post(f"{self.admin_url}/pins", json=body, headers=self._headers).raise_for_status()

    def pin_names(self):
        return [pin["name"] for pin in self.get("/pins")["pins"]]

    def post(self, body, **headers):
        return http.post(f"{self.url}/v1/chat/completions", json=body, headers=headers).raise_for_status()

    def states(self):
        return {worker["id"]: worker["state"] for worker in self.get("/workers")["workers"]}

    def follows(self, ids):
        """Waits until just these workers are ready, each with its feed arriving through Redis."""

        def found():
            workers = self.get("/workers")["workers"]
            return {each["id"]: (each["state"], each["index"], each["feed"], each["problems"]) for each in workers}

        expected = dict.fromkeys(ids, ("ready", "exact", "redis", []))
        try:
            wait_for(lambda: found() == expected, 120)
        except AssertionError:
            raise AssertionError(f"{found()} is not {expected}") from None

    def check_hits(self, other):
        """What this router sent is found by `other`, whose stream is counted though its client asked for no usage."""
        body = chat("tides")
        first = self.post(body).headers["x-warmroute-worker"]

        def indexed():
            reply = http.post(f"{other.admin_url}/explain", json=body, headers=other._headers).json()
            return any(worker["cached_tokens"] > 256 for worker in reply["workers"])

        wait_for(indexed)
        before = other.get("/stats")["cached_tokens"]
        again = other.post(body | {"stream": True})
        predicted = int(again.headers["x-warmroute-predicted-tokens"])
        assert (again.headers["x-warmroute-worker"], predicted > 256) == (first, True)
        events = [json.loads(line[6:]) for line in again.text.splitlines() if line.startswith("data: {")]
        assert events and not any(event.get("usage") for event in events)
        counted = wait_for(lambda: other.get("/stats")["cached_tokens"] - before)
        assert predicted <= counted < predicted + 32  # the sidecar groups SGLang's one-token pages
