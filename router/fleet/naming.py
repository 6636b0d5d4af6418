"""The id by which sessions, drains and other routers know a worker."""

from yarl import URL

from worker.net.http import join_host_port


class Naming:
    """A worker's name is its `--id`, or else its host and port. Its id adds what it takes to be unique."""

    def __init__(self) -> None:
        self.name = ""
        self.is_given = False  # whether the worker gives the name itself
        self.namesake_url: str | None = None  # of another worker that has the same name
        self._unique_name = ""
        self._rank_suffix = ""

    @property
    def id(self) -> str:
        return self.id_without_rank + self._rank_suffix

    @property
    def id_without_rank(self) -> str:
        return self._unique_name if self.namesake_url else self.name

    @property
    def ids(self) -> set[str]:
        """Its id, and those that it has had, or would have, with or without a namesake."""
        return {name + self._rank_suffix for name in (self._unique_name, self._shared_name)}

    @property
    def problem(self) -> str | None:
        if self.namesake_url and self.is_given:
            return f"the worker at {self.namesake_url} also has the id {self.name!r}: give each its own --id"
        return None

    @property
    def _shared_name(self) -> str:
        """A given name stands for all who have it. A host and port does not stand for the workers at its paths."""
        return self.name if self.is_given else self.id_without_rank

    def is_called(self, name: str) -> bool:
        return name in (self.id, self.id_without_rank, self._shared_name)

    def update(self, worker_url: str, given_id: str | None, rank: int | None) -> None:
        """`rank` is None for a worker that has only one."""
        url = URL(worker_url)
        host_port = join_host_port(url.host or "", url.port or 80)
        place = host_port + url.raw_path.rstrip("/")
        self.name = given_id or host_port
        self.is_given = given_id is not None
        self._unique_name = place if self.name == host_port else f"{self.name}@{place}"
        self._rank_suffix = "" if rank is None else f"/{rank}"
