"""What reading a request needs to know of the fleet. It is a snapshot, so any thread or process may use it."""

from collections.abc import Iterable

from msgspec import Struct

from worker.engines import UNKNOWN
from worker.protocol.errors import RequestError

from ..config.schema import ANY_MODEL
from .member import Member
from .pool import TokenizationProfile
from .route import Route


class Address(Struct, frozen=True):
    """Where to reach a worker."""

    worker_id: str
    url: str


class Group(Struct):
    """The workers of one model that tokenize alike."""

    block_sizes: set[int] = set()
    tokenizers: list[Address] = []  # the ready ones whose /tokenize may get clients' prompts
    can_continue: bool = True  # whether each ready one is known to go on from an unfinished message


Groups = dict[TokenizationProfile, Group]


class Catalog(Struct):
    """The fleet's models, aliases and LoRA adapters, and how the workers of each model tokenize."""

    names: set[str] = set()
    aliases: dict[str, str] = {}
    choices: list[str] = []  # the models to name in a request, unless it makes no difference
    adapters: dict[str, str] = {}  # with the route of each
    by_model: dict[str | None, Groups] = {}
    default_model: str | None = None  # what serves a request that names none
    moving_kv: set[str] = set()  # the routes whose engines are set up to take KV from others

    def require_model(self, model: str | None) -> None:
        """Engines take a request without a model, and whichever was free would answer with its own."""
        if model is None and self.choices:
            message = f"`model` is missing, and this fleet serves several: {', '.join(self.choices)}"
            raise RequestError(message, code="model_required", param="model")

    def allows(self, listed: Iterable[str], model: str) -> bool:
        """Whether `model` is among `listed`, where an alias stands for its model."""
        name = self.aliases.get(model, model)
        return any(self.aliases.get(each, each) == name for each in listed)

    def known_name(self, model: str | None) -> str | None:
        """The name under which a request is counted. None for one that a client has made up."""
        name = self.adapter(model, None) or model or self.default_model
        return name if name in self.names else None

    def moves_kv(self, model: str | None) -> bool:
        if not self.moving_kv:
            return False
        return model is None or ANY_MODEL in self.moving_kv or self.route_name(model) in self.moving_kv

    def route_name(self, model: str) -> str:
        return self.adapters.get(self.adapter(model, None) or "", model)

    def groups(self, model: str | None) -> Groups:
        """The model's workers, by tokenization profile. There is always at least one group."""
        found = (
            self.by_model.get(model) or self.by_model.get((model or "").partition(":")[0]) or self.by_model.get(None)
        )
        return found or {TokenizationProfile(None, UNKNOWN): Group(can_continue=False)}

    def adapter(self, model: str | None, lora_path: object) -> str | None:
        """vLLM serves an adapter as a model. SGLang also takes `base:adapter`, or the field `lora_path`."""
        if isinstance(lora_path, str) and lora_path:
            return lora_path
        return next((name for name in (model, (model or "").partition(":")[2]) if name in self.adapters), None)


def catalog_of(all_routes: Iterable[Route]) -> Catalog:
    catalog = Catalog()
    routes = list(all_routes)
    if len(routes) > 1:
        catalog.choices = sorted(route.name for route in routes)
    elif routes and not routes[0].name:
        catalog.choices = _distinct_models(routes[0])
    for route in routes:
        catalog.aliases |= dict.fromkeys(route.plan.spec.aliases, route.name)
        catalog.names.update(route.names)
        if route.plan.spec.kv_transfer or any(pool.spec.role != "both" or pool.spec.peer_port for pool in route.shares):
            catalog.moving_kv.add(route.name)
        for adapter in route.plan.spec.adapters:  # also while no worker has it
            catalog.adapters[adapter.name] = route.name
            catalog.names.add(adapter.name)
        # A request's first tokenization is its default, so the best comes first.
        for member in sorted(route.members, key=lambda each: (each.tokens.source == "none", not each.usable)):
            catalog.adapters |= dict.fromkeys(member.adapters, route.name)
            served = [route.name, *member.adapters] if route.name else list(member.models or ())
            catalog.names.update(served)
            for model in (None, *served):
                groups = catalog.by_model.setdefault(model, {})
                _add(groups.setdefault(member.tokenization, Group()), member)
    if len(routes) == 1 and not catalog.choices:
        base_models = (member.base_model for member in routes[0].members)
        catalog.default_model = routes[0].name or next(filter(None, base_models), None)
    return catalog


def _add(group: Group, member: Member) -> None:
    group.block_sizes.add(member.view.kv_cache.block_size)
    if not member.usable:
        return
    if member.may_be_asked:
        group.tokenizers.append(Address(member.view.id, member.url))
    if not (member.engine and member.tokens.source == "local" and member.view.kv_cache.comparable):
        group.can_continue = False


def _distinct_models(route: Route) -> list[str]:
    """Empty if the workers share a name. One that is down counts too, or its model's requests would go to another."""
    served = [member.models.keys() - member.adapters.keys() for member in route.members if member.models]
    if not served or set.intersection(*served):
        return []
    return sorted(set.union(*served))
