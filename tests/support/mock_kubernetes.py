"""A Kubernetes API server on loopback that knows only EndpointSlices, and the ways in which watches break."""

import asyncio
import contextlib
import json
import socket
import ssl
import subprocess

from aiohttp import web

LABEL = "kubernetes.io/service-name"


def endpoint(address, pod=None, **conditions):
    target = {"targetRef": {"kind": "Pod", "name": pod, "uid": f"uid-{pod}"}} if pod else {}
    return {"addresses": [address] if address else [], "conditions": conditions, **target}


def make_certificate(folder):
    """The paths of a self-signed certificate for 127.0.0.1, and of its key."""
    paths = folder / "ca.crt", folder / "server.key"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=mock"
    command = ["openssl", *options.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-out", paths[0], "-keyout"]
    subprocess.run([*command, paths[1]], check=True, capture_output=True, timeout=30)
    return paths


class Reports:
    """A `Report` that can be waited on."""

    def __init__(self):
        self.calls, self.workers, self.problem = [], None, None

    def __call__(self, workers, problem):
        self.calls.append((workers, problem))
        self.problem = problem
        if workers is not None:
            self.workers = {url: presence.value for url, presence in workers.items()}

    async def until(self, condition):
        for _ in range(4000):
            if condition():
                return
            await asyncio.sleep(0.005)
        raise AssertionError(f"still false after {self.calls[-5:]}")

    async def show(self, workers):
        await self.until(lambda: self.workers == workers)

    async def say(self, words):
        await self.until(lambda: words in (self.problem or ""))


class MockKubernetes:
    def __init__(self, namespace="llm", certificate=None):
        self.namespace = namespace
        self.token = None  # when set, the only one that is accepted
        self.verbs = {"list", "watch"}
        self.page_size = 100
        self.retry_after = None  # when set, the next call gets 429 with this header
        self.gone_in_stream = True  # or as the reply's status
        self.requests = []  # each one's query
        self._certificate = certificate
        self._slices, self._history, self._watches = {}, [], []
        self._version = self._oldest = 1

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices", self._get)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        tls = None
        if self._certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(*self._certificate)
        sock = socket.create_server(("127.0.0.1", 0))
        self.port = sock.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        await web.SockSite(self._runner, sock, ssl_context=tls).start()
        return self

    async def __aexit__(self, *error):
        await self._runner.cleanup()

    @property
    def lists(self):
        return sum("watch" not in query and "continue" not in query for query in self.requests)

    @property
    def watching(self):
        return bool(self._watches)

    def put(self, name, endpoints, ports=(("http", 8000),), address_type="IPv4", service="engines"):
        part = {
            "metadata": {"name": name, "labels": {LABEL: service}},
            "addressType": address_type,
            "endpoints": endpoints or None,
            "ports": [{"name": port_name, "port": port, "protocol": "TCP"} for port_name, port in ports] or None,
        }
        self._record("MODIFIED" if name in self._slices else "ADDED", part)
        self._slices[name] = self._history[-1]["object"]

    def delete(self, name):
        self._record("DELETED", self._slices.pop(name))

    def bookmark(self):
        self._version += 1
        self.send({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(self._version)}}})
        return str(self._version)

    def compact(self):
        self._oldest, self._history = self._version, []

    def send(self, message):
        """To every watch: an event, raw bytes, or one of `end`, `cut` and `freeze`."""
        for queue in self._watches:
            queue.put_nowait(message)
        if isinstance(message, str):
            self._watches = []

    def _record(self, kind, part):
        self._version += 1
        metadata = part["metadata"] | {"resourceVersion": str(self._version)}
        self._history.append({"type": kind, "object": part | {"metadata": metadata}})
        self.send(self._history[-1])

    def _selects(self, request, part):
        labels = part["metadata"].get("labels")
        selected = not labels or request.query["labelSelector"] == f"{LABEL}={labels[LABEL]}"
        return selected and request.match_info["namespace"] == self.namespace

    async def _get(self, request):
        self.requests.append(dict(request.query))
        verb = "watch" if "watch" in request.query else "list"
        if self.retry_after:
            headers = {"Retry-After": self.retry_after}
            self.retry_after = None
            return web.json_response({"kind": "Status", "code": 429}, status=429, headers=headers)
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return _status(401)
        if verb not in self.verbs:
            return _status(403)
        if verb == "watch":
            return await self._watch(request)
        parts = [part for _, part in sorted(self._slices.items()) if self._selects(request, part)]
        start = int(request.query.get("continue", 0))
        end = start + min(self.page_size, int(request.query["limit"]))
        metadata = {"resourceVersion": str(self._version)} | ({"continue": str(end)} if end < len(parts) else {})
        return web.json_response({"kind": "EndpointSliceList", "metadata": metadata, "items": parts[start:end]})

    async def _watch(self, request):
        since = int(request.query["resourceVersion"])
        if since < self._oldest and not self.gone_in_stream:
            return _status(410)
        queue, response = asyncio.Queue(), web.StreamResponse()
        if since < self._oldest:
            queue.put_nowait({"type": "ERROR", "object": {"kind": "Status", "metadata": {}, "code": 410}})
        for event in self._history:
            if int(event["object"]["metadata"]["resourceVersion"]) > since:
                queue.put_nowait(event)
        self._watches.append(queue)
        try:
            await response.prepare(request)
            await self._stream(request, response, queue)
        finally:
            with contextlib.suppress(ValueError):
                self._watches.remove(queue)
        return response

    async def _stream(self, request, response, queue):
        message = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(float(request.query["timeoutSeconds"])):
                while not isinstance(message := await queue.get(), str):
                    if isinstance(message, bytes):
                        await response.write(message)
                    elif self._selects(request, message["object"]):
                        await response.write(json.dumps(message).encode() + b"\n")
        if message == "cut":
            request.transport.abort()
        elif message == "freeze":
            await asyncio.Event().wait()


def _status(code):
    return web.json_response({"kind": "Status", "status": "Failure", "code": code}, status=code)
