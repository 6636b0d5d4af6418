"""Users' mistakes, as errors that say what to change."""

import json
from collections.abc import Mapping

OWN_FAULT = "router_fault"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


class SetupError(Exception):
    """A flag, file or model that a process cannot start with. Commands print it as one line and exit 2."""


class RequestError(Exception):
    """A request that cannot be served. Servers answer it in OpenAI's error shape, or Anthropic's on its route."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param
        self.headers = headers or {}

    def body(self, path: str = "") -> bytes:
        """The JSON reply, in the error shape of the API that `path` belongs to."""
        if path.startswith("/v1/messages"):
            error_type = _ANTHROPIC_TYPES.get(
                self.status, "invalid_request_error" if self.status < 500 else "api_error"
            )
            return _encode({"type": "error", "error": {"type": error_type, "message": self.message}})
        return _encode({"error": self._openai_members()})

    def event(self, path: str = "", response: Mapping[str, object] | None = None, sequence_number: int = 0) -> bytes:
        """The error as the last event of a stream. The other arguments are for the Responses API."""
        if not path.startswith("/v1/responses"):
            name = b"event: error\n" if path.startswith("/v1/messages") else b""
            return name + b"data: " + self.body(path) + b"\n\n"
        failed = {"object": "response", "output": [], **(response or {})}
        failed |= {"status": "failed", "error": {"code": "server_error", "message": self.message}}
        document = {"type": "response.failed", "sequence_number": sequence_number, "response": failed}
        document["error"] = self._openai_members()  # OpenAI's SDK raises only on this
        return b"event: response.failed\ndata: " + _encode(document) + b"\n\n"

    def _openai_members(self) -> dict[str, object]:
        error_type = "invalid_request_error" if self.status < 500 else "server_error"
        return {"message": self.message, "type": error_type, "param": self.param, "code": self.code}


def own_fault() -> RequestError:
    """For an exception of our own, which the log has."""
    return RequestError("the request met a fault in the router", status=500, code=OWN_FAULT)


def _encode(document: object) -> bytes:
    """Without msgspec, since `--help` imports this module."""
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
