"""Tells apart workers that have one name: those with one `--id`, or at several paths of one host and port."""

from collections.abc import Iterable

from .member import Member


def settle_names(members: Iterable[Member]) -> None:
    """Gives each worker that shares its name with another an id of its own, which every router works out alike."""
    by_name: dict[str, list[Member]] = {}
    for member in members:
        by_name.setdefault(member.naming.name, []).append(member)
    for namesakes in by_name.values():
        urls = _clashing_urls(namesakes)
        for member in namesakes:
            member.note_namesake(next((url for url in urls if url != member.url), None))


def _clashing_urls(namesakes: list[Member]) -> list[str]:
    """Empty unless they are different workers.

    A restarted pod keeps its id while its old address is still listed, so a clash of given ids starts only between
    two that serve. It then lasts until one leaves, so that no id changes with another worker's health.
    """
    urls: dict[str, str] = {}  # one for each process, which may be reached by two URLs
    for member in namesakes:
        is_serving = member.state == "ready" and not member.is_leaving
        if member.rank == 0 and (is_serving or member.naming.namesake_url or not member.naming.is_given):
            urls[member.positions[-1].epoch if member.positions else member.url] = member.url
    return sorted(set(urls.values())) if len(set(urls.values())) > 1 else []
