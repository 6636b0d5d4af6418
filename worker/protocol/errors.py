"""Users' mistakes, as errors that say what to change."""

import json

_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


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
        message = self.message.encode(errors="replace").decode()
        if path.startswith("/v1/messages"):
            error_type = _ANTHROPIC_TYPES.get(
                self.status, "invalid_request_error" if self.status < 500 else "api_error"
            )
            return _encode({"type": "error", "error": {"type": error_type, "message": message}})
        error_type = "invalid_request_error" if self.status < 500 else "server_error"
        return _encode({"error": {"message": message, "type": error_type, "param": self.param, "code": self.code}})

    def event(self, path: str = "") -> bytes:
        """The error as the last event of a stream."""
        name = b"event: error\n" if path.startswith(("/v1/messages", "/v1/responses")) else b""
        return name + b"data: " + self.body(path) + b"\n\n"


def _encode(document: object) -> bytes:
    """Without msgspec, since `--help` imports this module."""
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
