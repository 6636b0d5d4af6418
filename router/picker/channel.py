"""One gRPC stream from Envoy, which stands for one HTTP request, in the terms of headers and bodies."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Any, Literal, TypeVar

from google.protobuf.json_format import MessageToDict

from worker.protocol.errors import RequestError

from ..proxy.http.headers import Headers
from .messages import APPEND, FULL_DUPLEX_STREAMED, OVERWRITE, ProcessingResponse

DESTINATION = "x-gateway-destination-endpoint"
CHUNK_BYTES = 62_000  # Envoy advises at most 64 KB

Side = Literal["request", "response"]
Result = TypeVar("Result")


class ClosedError(Exception):
    """Envoy has ended the exchange: its client has left, its upstream has broken off, or it has answered by itself."""


class Channel:
    """`context` is gRPC's. Each read raises ClosedError if Envoy sends anything but what comes next."""

    def __init__(self, context: Any) -> None:
        self.ended = False  # whether the side that is being read has no more to come
        self._context = context
        self._message: Any = None
        self._has_trailers = False
        self._reading: asyncio.Future[Any] | None = None

    async def read_headers(self, side: Side) -> Headers:
        """They include the pseudo-headers, such as `:path`."""
        part = await self._read(f"{side}_headers")
        self.ended = part.end_of_stream
        self._has_trailers = False
        return Headers((each.key, each.raw_value.decode("latin-1") or each.value) for each in part.headers.headers)

    async def read_chunk(self, side: Side) -> bytes:
        """Trailers end a body too."""
        part = await self._read(f"{side}_body", f"{side}_trailers")
        self._has_trailers = self._message.HasField(f"{side}_trailers")
        self.ended = self._has_trailers or part.end_of_stream
        return b"" if self._has_trailers else bytes(part.body)

    async def unless_closed(self, work: Awaitable[Result]) -> Result:
        """While a request waits at the router, anything from Envoy means that it is over."""
        working = asyncio.ensure_future(work)
        self._reading = asyncio.ensure_future(self._context.read())
        try:
            await asyncio.wait([working, self._reading], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise ClosedError
            return working.result()
        finally:
            working.cancel()

    def check_modes(self) -> None:
        """Call it after the request's headers. In any other mode, a body would be lost or a reply go unseen."""
        config = self._message.protocol_config
        modes = {config.request_body_mode, config.response_body_mode}
        if self._message.HasField("protocol_config") and modes != {FULL_DUPLEX_STREAMED}:
            message = "the endpoint picker needs request_body_mode and response_body_mode to be FULL_DUPLEX_STREAMED"
            raise RequestError(message, status=500, code="picker_mode")

    def subset(self) -> frozenset[str] | None:
        """The endpoints that the gateway allows, by the message just read. None if it allows all."""
        given = self._metadata("envoy.lb.subset_hint", f"{DESTINATION}-subset")
        if given is None:
            return None
        entries = given if isinstance(given, list) else [given]
        return frozenset(each.strip() for entry in entries for each in str(entry).split(","))

    def served_endpoint(self) -> str | None:
        served = self._metadata("envoy.lb", f"{DESTINATION}-served")
        return served if isinstance(served, str) else None

    async def send_headers(self, side: Side, before: Headers, after: Headers, destination: str | None = None) -> None:
        reply = ProcessingResponse()
        response = getattr(reply, f"{side}_headers").response
        _mutate(response.header_mutation, before, after)
        if destination:
            response.clear_route_cache = True
            reply.dynamic_metadata.update({"envoy.lb": {DESTINATION: destination}})
        await self._context.write(reply)

    async def send_body(self, side: Side, data: bytes) -> None:
        """Only what is sent back travels on. Once the side has `ended`, this also ends it."""
        ends = self.ended and not self._has_trailers
        for start in range(0, len(data) or ends, CHUNK_BYTES):
            reply = ProcessingResponse()
            chunk = getattr(reply, f"{side}_body").response.body_mutation.streamed_response
            chunk.body = data[start : start + CHUNK_BYTES]
            chunk.end_of_stream = ends and start + CHUNK_BYTES >= len(data)
            await self._context.write(reply)
        if self._has_trailers:
            await self._context.write(ProcessingResponse(**{f"{side}_trailers": {}}))

    async def answer(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        """Has Envoy give its client this JSON, in place of a worker's reply."""
        reply = ProcessingResponse(immediate_response={"status": {"code": status}, "body": body})
        _mutate(reply.immediate_response.headers, Headers(), Headers({"content-type": "application/json", **headers}))
        await self._context.write(reply)

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()

    async def _read(self, *expected: str) -> Any:
        reading, self._reading = self._reading, None
        message = await (reading or self._context.read())
        name = message.WhichOneof("part") if message else None
        if name not in expected:
            raise ClosedError
        self._message = message
        return getattr(message, name)

    def _metadata(self, namespace: str, key: str) -> object:
        found = (each.value for each in self._message.metadata_context.filter_metadata if each.key == namespace)
        return next((MessageToDict(fields).get(key) for fields in found), None)


def _mutate(mutation: Any, before: Headers, after: Headers) -> None:
    """Overwriting matters: by default Envoy appends, and a client could then choose its own destination."""
    mutation.SetInParent()
    mutation.remove_headers.extend(dict.fromkeys(name.lower() for name in before if name not in after))
    for name in dict.fromkeys(name.lower() for name in after):
        if after.getall(name) != before.getall(name, []):
            for number, value in enumerate(after.getall(name)):
                header = {"key": name, "raw_value": value.encode("latin-1")}
                mutation.set_headers.add(header=header, append_action=APPEND if number else OVERWRITE)
