"""Hides the secrets that a model's spec can hold, which are in its local workers' flags, and puts them back."""

from collections.abc import Callable

from msgspec.structs import replace

from worker.protocol.errors import RequestError

from .schema import ModelSpec, PoolSpec

HIDDEN = "(hidden)"
_SECRET_FLAGS = ("--api-key", "--admin-token", "--redis-url")

Args = tuple[str, ...]


def without_secrets(models: tuple[ModelSpec, ...]) -> tuple[ModelSpec, ...]:
    return tuple(_with_args(model, lambda _, args: _hidden(args)) for model in models)


def with_secrets_of(running: tuple[ModelSpec, ...], models: tuple[ModelSpec, ...]) -> tuple[ModelSpec, ...]:
    """A spec that was read from a router can be sent back to it."""
    known = {(model.name, pool.name): pool.local.args for model in running for pool in model.pools if pool.local}

    def restored(model: ModelSpec, pool: PoolSpec, args: Args) -> Args:
        secrets = {flag: value for _, flag, value in _secrets(known.get((model.name, pool.name), ()))}
        words = list(args)
        for index, flag, value in _secrets(args):
            if value == HIDDEN and flag not in secrets:
                message = f"{flag} of the pool {pool.name} is {HIDDEN}, and no running pool of that name has its value"
                raise RequestError(message, param="models")
            if value == HIDDEN:
                words[index] = words[index].removesuffix(HIDDEN) + secrets[flag]
        return tuple(words)

    return tuple(_with_args(model, lambda pool, args: restored(model, pool, args)) for model in models)  # noqa: B023


def _with_args(model: ModelSpec, edit: Callable[[PoolSpec, Args], Args]) -> ModelSpec:
    pools = (
        replace(pool, local=replace(pool.local, args=edit(pool, pool.local.args))) if pool.local else pool
        for pool in model.pools
    )
    return replace(model, pools=tuple(pools))


def _hidden(args: Args) -> Args:
    words = list(args)
    for index, _, value in _secrets(args):
        words[index] = words[index].removesuffix(value) + HIDDEN
    return tuple(words)


def _secrets(args: Args) -> list[tuple[int, str, str]]:
    """Each with the position of the word that ends in it, and its flag."""
    found = []
    for index, word in enumerate(args):
        flag, equals, value = word.partition("=")
        if index and args[index - 1] in _SECRET_FLAGS:
            found.append((index, args[index - 1], word))
        elif equals and flag in _SECRET_FLAGS:
            found.append((index, flag, value))
    return found
