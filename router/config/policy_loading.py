"""Imports users' policies. Only a router's own flags, its own file and installed entry points may name code."""

import difflib
import importlib
import importlib.metadata
import importlib.util
import inspect
import operator
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from worker.protocol.errors import SetupError

from .policy_names import CLASS_PATH, ENTRY_POINTS, OUR_POLICIES


class PolicyLoader:
    """Keeps one instance of each user's policy in `loaded`. A module is looked for on the path, and then in `folders`.

    Each method raises SetupError for a policy that it cannot load.
    """

    def __init__(self, folders: Iterable[Path] = (), given: Mapping[str, Any] | None = None) -> None:
        self.loaded: dict[str, Any] = dict(given or {})
        self._declared: Mapping[str, str] = {}
        self._folders = list(folders)

    def declare(self, declared: Mapping[str, str]) -> None:
        """Takes the fleet file's `policies`."""
        changed = {name: self._make(path) for name, path in declared.items() if self._declared.get(name) != path}
        self.loaded.update(changed)
        self._declared = declared

    def load_from_flag(self, policy: str) -> None:
        """A name, or MODULE:CLASS."""
        if CLASS_PATH.fullmatch(policy) and policy not in self.loaded:
            self.loaded[policy] = self._make(policy)
        self.load(policy)

    def load(self, name: str) -> None:
        """Safe for a name from a revision: it imports only what an installed entry point of that name says."""
        if name in OUR_POLICIES or name in self.loaded:
            return
        installed = _installed()
        if name not in installed:
            known = [*OUR_POLICIES, *self._declared, *installed]
            near = "".join(f"; did you mean {each!r}?" for each in difflib.get_close_matches(name, known, n=1))
            raise SetupError(f"there is no policy {name[:200]!r}; the policies are {', '.join(known)}{near}")
        self.loaded[name] = self._make(installed[name])

    def _make(self, path: str) -> Any:
        module_name, _, class_name = path.partition(":")
        try:
            return checked_policy(operator.attrgetter(class_name)(self._import(module_name)), path)
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(f"cannot load the policy {path}: {type(error).__name__}: {error}") from None

    def _import(self, name: str) -> ModuleType:
        """A user's router.py or worker.py gets another name, since this process has packages of those names."""
        for folder in self._folders:
            if str(folder) not in sys.path:
                sys.path.append(str(folder))  # last, so that nothing there hides a module that the router needs
        file = next((path for folder in self._folders if (path := folder / f"{name}.py").is_file()), None)
        if file is None or name not in ("router", "worker"):
            return importlib.import_module(name)
        spec = importlib.util.spec_from_file_location(f"warmroute_policy_{name}", file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def checked_policy(given: Any, name: str) -> Any:
    """An instance, of a class or as it was given."""
    policy = given() if inspect.isclass(given) else given
    choose = getattr(policy, "choose", None)
    if not callable(choose) or inspect.iscoroutinefunction(choose):
        raise SetupError(f"the policy {name} needs a plain method choose(request, candidates), as warmroute.Policy has")
    return policy


def installed_names() -> list[str]:
    return list(_installed())


def _installed() -> dict[str, str]:
    entries = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {entry.name: f"{entry.module}:{entry.attr}" for entry in entries}
