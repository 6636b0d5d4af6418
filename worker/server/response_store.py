"""The latest responses, in memory, for `previous_response_id` and `GET /v1/responses/{id}`."""

from collections import OrderedDict
from typing import Any

import msgspec
from msgspec import Struct

from ..net.fields import optional
from ..protocol.errors import RequestError
from ..rendering.response_items import Item, input_items

KEPT_BYTES = 256 << 20
KEPT_RESPONSES = 65_536


class _Stored(Struct):
    response: bytes
    conversation: bytes  # every item up to its end, so that it needs no earlier response

    @property
    def size_bytes(self) -> int:
        return len(self.response) + len(self.conversation)


class ResponseStore:
    """The least recently used response leaves first."""

    def __init__(self) -> None:
        self._by_id: OrderedDict[str, _Stored] = OrderedDict()
        self._bytes = 0

    def conversation_of(self, body: dict[str, Any]) -> list[Item]:
        """The request's items, after those of the response that it continues."""
        own = [item for _, item in input_items({"input": body.get("input")})]
        previous_id = optional(body, "previous_response_id", str)
        if previous_id is None:
            return own
        earlier = self._find(previous_id, "previous_response_id").conversation
        return msgspec.json.decode(earlier, type=list[Item]) + own

    def keep(self, items: list[Item], response: dict[str, Any]) -> None:
        if response["store"] is False:
            return
        stored = _Stored(msgspec.json.encode(response), msgspec.json.encode(items + response["output"]))
        self._by_id[response["id"]] = stored
        self._bytes += stored.size_bytes
        while self._bytes > KEPT_BYTES or len(self._by_id) > KEPT_RESPONSES:
            self.delete(next(iter(self._by_id)))

    def get(self, response_id: str) -> bytes:
        return self._find(response_id, None).response

    def delete(self, response_id: str) -> None:
        self._bytes -= self._find(response_id, None).size_bytes
        del self._by_id[response_id]

    def _find(self, response_id: str, param: str | None) -> _Stored:
        if response_id not in self._by_id:
            message = f"this worker has no response {response_id[:200]!r}; it keeps only the latest, and in memory"
            raise RequestError(message, status=404, code="not_found", param=param)
        self._by_id.move_to_end(response_id)
        return self._by_id[response_id]
