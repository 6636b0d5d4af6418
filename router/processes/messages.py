"""What a supervisor and its serving processes tell each other. `number` names a request within one process."""

from typing import Any, Literal

from msgspec import Struct

from worker.protocol.errors import RequestError

from ..dispatch.contract import Arrival, Ending, Facts, Leg, NoRetryError
from ..fleet.catalog import Catalog, Group
from ..fleet.pools import RendererSource
from ..proxy.front_end import ProxySettings, ProxyStats
from ..scheduling.request import StoredId, Traits


class _Message(Struct, array_like=True, tag=True):
    pass


class Variant(Struct, array_like=True):
    """A request as some workers tokenize it."""

    tokenizations: list[int]
    prompts: list[bytes]
    root: int
    true_tokens: int
    traits: Traits
    hashes: dict[int, list[bytes]]  # packed, for each prompt, by block size


class Open(_Message):
    number: int
    arrival: Arrival
    confirm: bool  # whether the process waits for `Opened` before it reads the body


class Next(_Message):
    number: int
    variants: list[Variant]


class ShowBody(_Message):
    number: int
    body: bytes
    credentials: dict[str, str]


class PrefillLegEnded(_Message):
    number: int
    facts: Facts


class PrefillDone(_Message):
    number: int


class Output(_Message):
    number: int
    is_tool_call: bool


class Stored(_Message):
    number: int
    ids: list[StoredId]


class End(_Message):
    number: int
    facts: Facts


class Close(_Message):
    number: int
    ending: Ending


class Ask(_Message):
    number: int
    question: Literal["readiness", "model_cards"]


class Heartbeat(_Message):
    stats: ProxyStats


ToSupervisor = Open | Next | ShowBody | PrefillLegEnded | PrefillDone | Output | Stored | End | Close | Ask | Heartbeat


class Opened(_Message):
    number: int


class Attempted(_Message):
    number: int
    legs: list[Leg]  # each with the number of its tokenization
    wants_body: bool


class Answer(_Message):
    number: int
    document: Any


class Refused(_Message):
    number: int
    message: str
    status: int
    code: str | None
    param: str | None
    headers: dict[str, str]
    no_retry: bool

    @classmethod
    def of(cls, number: int, error: RequestError) -> "Refused":
        no_retry = isinstance(error, NoRetryError)
        return cls(number, error.message, error.status, error.code, error.param, error.headers, no_retry)

    def error(self) -> RequestError:
        kind = NoRetryError if self.no_retry else RequestError
        return kind(self.message, status=self.status, code=self.code, param=self.param, headers=self.headers)


class Configure(_Message):
    settings: ProxySettings


class Tokenization(Struct, frozen=True):
    """A `TokenizationProfile`, with what another process needs to load its renderer."""

    renderer: RendererSource | None
    engine: str
    asked: int | None


class NewCatalog(_Message):
    catalog: Catalog  # without `by_model`
    tokenizations: dict[int, Tokenization]
    groups: list[tuple[str | None, int, Group]]  # each with its model and its tokenization


class Abandon(_Message):
    url: str
    paused: bool


ToServing = Opened | Attempted | Answer | Refused | Configure | NewCatalog | Abandon
