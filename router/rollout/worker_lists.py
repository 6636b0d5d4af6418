"""Adds one worker to a pool that lists its URLs, or removes one. Pure."""

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from worker.protocol.errors import RequestError

from ..config.rules import discovery_methods
from ..config.schema import ANY_MODEL, ModelSpec, PoolSpec
from ..replication.revisions import Models, State, WorkerList

KEPT_LISTS = 8


def with_worker(models: Models, url: str, model_name: str | None, pool_name: str | None) -> Models:
    """A worker that is in that pool already changes nothing."""
    model = _chosen_model(models, model_name)
    pool = _chosen_pool(model, pool_name)
    if pool.urls is None:
        raise _not_listed(pool, "pool")
    place = _place_of(models, {url})
    if place is None:
        return _with_urls(models, model, pool, (*pool.urls, url))
    if place != (model, pool):
        message = f"`url` is already in the pool {place[1].name} of {place[0].name}: remove it there first"
        raise RequestError(message, status=409, code="worker_exists", param="url")
    return models


def without_worker(models: Models, name: str, urls: set[str], found_in: PoolSpec | None) -> Models:
    """`urls` are those that `name` may stand for, and `found_in` is the pool of a running worker of that name."""
    place = _place_of(models, urls)
    if place is None and found_in is None:
        raise RequestError(f"no worker has the id or URL {name!r}: see /workers", status=404, param="id")
    if place is None:
        assert found_in is not None
        if found_in.urls is None:
            raise _not_listed(found_in, "id")
        message = f"{name} is in the pool {found_in.name}, which a rollout is replacing: drain it instead"
        raise RequestError(message, status=409, code="rollout_running", param="id")
    model, pool = place
    left = tuple(url for url in pool.urls or () if url not in urls)
    if not left:
        message = f"{name} is the last worker of the pool {pool.name}: add another first, or drain it"
        raise RequestError(message, status=409, code="last_worker", param="id")
    return _with_urls(models, model, pool, left)


def listed_models(state: State, from_flags: Models) -> Models:
    """For a router without a fleet file. A pool's changes hold until it is started with other URLs."""
    changed = {each.flags: each.urls for each in state.worker_lists}
    [model] = from_flags
    pools = (
        replace(pool, urls=changed.get(_flags_digest(pool), pool.urls)) if pool.urls else pool for pool in model.pools
    )
    return (replace(model, pools=tuple(pools)),)


def with_list(state: State, from_flags: Models, models: Models) -> State:
    [before] = listed_models(state, from_flags)
    for flagged, old, new in zip(from_flags[0].pools, before.pools, models[0].pools, strict=True):
        if old != new:
            listed = WorkerList(_flags_digest(flagged), new.urls or ())
            others = (each for each in state.worker_lists if each.flags != listed.flags)
            state = replace(state, worker_lists=(*others, listed)[-KEPT_LISTS:])
    return state


def _flags_digest(pool: PoolSpec) -> str:
    return xxh3_64_hexdigest(" ".join(sorted(pool.urls or ())).encode())


def _chosen_model(models: Models, name: str | None) -> ModelSpec:
    for model in models:
        if model.name == ANY_MODEL or name in (model.name, *model.aliases) or (name is None and len(models) == 1):
            return model
    raise _unclear("model", name, [model.name for model in models])


def _chosen_pool(model: ModelSpec, name: str | None) -> PoolSpec:
    for pool in model.pools:
        if name == pool.name or (name is None and len(model.pools) == 1):
            return pool
    raise _unclear("pool", name, [pool.name for pool in model.pools])


def _unclear(param: str, name: str | None, names: list[str]) -> RequestError:
    cause = "is missing" if name is None else f"cannot be {name[:200]!r}"
    message = f"`{param}` {cause}: name one of {', '.join(names)}"
    return RequestError(message, status=400 if name is None else 404, param=param)


def _not_listed(pool: PoolSpec, param: str) -> RequestError:
    [method] = discovery_methods(pool)
    message = f"the pool {pool.name} finds its workers by `{method}`, and has no list of URLs to change"
    return RequestError(message, status=409, code="pool_not_listed", param=param)


def _place_of(models: Models, urls: set[str]) -> tuple[ModelSpec, PoolSpec] | None:
    places = ((model, pool) for model in models for pool in model.pools)
    return next((place for place in places if not urls.isdisjoint(place[1].urls or ())), None)


def _with_urls(models: Models, model: ModelSpec, pool: PoolSpec, urls: tuple[str, ...]) -> Models:
    pools = tuple(replace(each, urls=urls) if each is pool else each for each in model.pools)
    return tuple(replace(each, pools=pools) if each is model else each for each in models)
