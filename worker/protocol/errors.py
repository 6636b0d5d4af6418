"""Users' mistakes, as errors that say what to change."""

import msgspec


class SetupError(Exception):
    """A flag, file or model that a process cannot start with. Commands print it as one line and exit 2."""


class RequestError(Exception):
    """A request that cannot be served. Servers answer it in OpenAI's error shape."""

    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param

    def body(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return msgspec.json.encode(
            {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}
        )
