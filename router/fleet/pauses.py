"""Asks an engine whether it is asleep or paused. vLLM then passes its health check, and holds every request."""

import time

import msgspec

from .control import CONTROL_FAULTS, Control, RefusedError
from .member import Member

TIMEOUT_S = 0.5
ASK_AGAIN_S = 60.0  # for a route that the engine lacks, so that its log is not filled with 404s


class PauseProbe:
    """Calls the `pause_paths` of one worker's profile. `/is_sleeping` answers `{"is_sleeping": true}`, and so on."""

    def __init__(self, member: Member, control: Control) -> None:
        self._member = member
        self._control = control
        self._answers: dict[str, bool] = {}  # the latest, by path
        self._due_s: dict[str, float] = {}

    async def reason(self) -> str | None:
        """None unless the engine says that it is paused."""
        if self._member.state in ("starting", "down"):  # it may be another process by now
            self._answers.clear()
            self._due_s.clear()
        for path in self._member.profile.pause_paths:
            if time.monotonic() >= self._due_s.get(path, 0.0):
                await self._ask(path)
            if self._answers.get(path):
                return f"its {path} says that it computes nothing now"
        return None

    async def _ask(self, path: str) -> None:
        """The engine answers between two steps, so a slow or failed call leaves the last answer standing."""
        answer = None
        try:
            reply = await self._control.call("GET", self._member.url + path, timeout_s=TIMEOUT_S)
            answer = msgspec.json.decode(reply, type=dict[str, object]).get(path.lstrip("/"))
        except RefusedError as error:
            if error.status == 429 or (error.status >= 500 and error.status != 501):
                return
        except CONTROL_FAULTS:
            return
        except (ValueError, RecursionError):
            pass
        self._answers[path] = answer is True
        if not isinstance(answer, bool):
            self._due_s[path] = time.monotonic() + ASK_AGAIN_S
