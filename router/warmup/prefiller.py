"""The one-token request that makes any OpenAI server compute a prefix, for warm-up and for pins alike."""

import time

import msgspec
from msgspec import Struct

from worker.protocol.errors import RequestError
from worker.protocol.pins import NamedPin
from worker.protocol.stream_events import Usage
from worker.rendering.chat import CHAT, COMPLETIONS

from ..fleet.control import Control
from ..fleet.member import Member
from ..prompts.preprocessor import Preprocessor
from ..scheduling.request import TokenizedRequest


class Prefill(Struct, frozen=True):
    """A request whose prompt is the prefix, and which asks for one token."""

    path: str
    body: bytes

    @classmethod
    def of_pin(cls, pin: NamedPin, default_model: str | None = None) -> "Prefill":
        fields = pin.prefix_body() | {"max_tokens": 1, "temperature": 0}
        model = pin.model or default_model
        if model:
            fields["model"] = model
        return cls(CHAT if "messages" in fields else COMPLETIONS, msgspec.json.encode(fields))


class Prefiller:
    """Renders prefills as clients' requests are rendered, sends them, and books them in the worker's cache state."""

    def __init__(self, control: Control, preprocessor: Preprocessor) -> None:
        self._control = control
        self._preprocessor = preprocessor

    async def render(self, prefill: Prefill) -> TokenizedRequest | None:
        """With a variant for each tokenization profile. None for a request that no worker would take."""
        try:
            return await self._preprocessor.inspect(prefill.path, {}, prefill.body)
        except RequestError:
            return None

    async def render_for(self, member: Member, prefill: Prefill) -> TokenizedRequest | None:
        """As this worker tokenizes it."""
        request = await self.render(prefill)
        return request.variants.get(member.tokenization, request) if request else None

    async def send(self, member: Member, prefill: Prefill, request: TokenizedRequest | None, timeout_s: float) -> Usage:
        """`request` is from `render_for`. Raises what `Control.call` does, and then books nothing."""
        url = member.url + prefill.path
        body = msgspec.Raw(prefill.body)
        async with member.weights.computing():
            reply = await self._control.call("POST", url, timeout_s=timeout_s, body=body, headers=member.view.headers)
        if request:
            member.note_prefill(request, time.monotonic())
        usage = Usage()
        usage.read(reply)
        return usage
