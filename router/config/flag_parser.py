"""An argument parser whose flags also read the environment. It imports no third-party library, for `--help`."""

import argparse
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from worker.files.text_values import text_to_bool
from worker.protocol.errors import SetupError


class _Flag(NamedTuple):
    action: argparse.Action
    default: object
    many: bool
    guard: bool

    @property
    def variable(self) -> str:
        return f"WARMROUTE_{self.action.dest.upper()}"

    @property
    def is_switch(self) -> bool:
        return self.action.nargs == 0

    def convert(self, text: str) -> object:
        """Raises ArgumentTypeError."""
        value = self.action.type(text) if callable(self.action.type) else text
        if self.action.choices and value not in self.action.choices:
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(self.action.choices)}, not {text!r}")
        return value


class Parser(argparse.ArgumentParser):
    """Each flag falls back to `WARMROUTE_<FLAG>`, and then to its default.

    The namespace's `given` has the names of those that came from a flag or a variable.

    `add_flags` is called only once this parser is used. So `warmroute --help` imports nothing that a subcommand's
    flags need.
    """

    def __init__(self, add_flags: Callable[["Parser"], None] | None = None, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._flags: dict[str, _Flag] = {}
        self._add_flags = add_flags

    def flag(
        self,
        name: str,
        text: str,
        default: object = None,
        *,
        default_text: str | None = None,
        many: bool = False,
        guard: bool = False,
        **options: Any,
    ) -> None:
        """With `many`, values may follow one flag or each have their own; a variable separates them by commas."""
        if many:
            options |= {"action": "extend", "nargs": options.get("nargs", "+")}
        if default_text is None and default is not None and "action" not in options:
            default_text = str(default)
        if default_text is not None:
            text += f" (default: {default_text})"
        action = self.add_argument(name, help=text, default=None, **options)
        self._flags[action.dest] = _Flag(action, default, many, guard)

    def guard(self, name: str, text: str, **options: Any) -> None:
        """A flag that keeps something closed or apart. An empty value, as from an empty Secret, is an error."""
        self.flag(name, text, guard=True, **options)

    def switch(self, name: str, text: str) -> None:
        self.flag(name, text, False, action="store_true")

    def load_flags(self) -> None:
        add_flags = self._add_flags
        self._add_flags = None
        if add_flags:
            add_flags(self)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.load_flags()
        namespace, rest = super().parse_known_args(args, namespace)
        namespace.given = getattr(namespace, "given", set())
        for name, flag in self._flags.items():
            value = getattr(namespace, name)
            if flag.guard:
                self._refuse_empty(flag, value)
            if value is None:
                value = self._from_variable(flag)
            if value is None:
                value = flag.default
            else:
                namespace.given.add(name)
            setattr(namespace, name, value)
        return namespace, rest

    def check_arguments(self, arguments: Mapping[str, object]) -> dict[str, Any]:
        """Checks and converts a program's values, by names such as `queue_size`, as if flags had given them.

        No variable is read. Raises SetupError, which names the argument.
        """
        self.load_flags()
        values = {}
        for name, value in arguments.items():
            if name not in self._flags:
                raise SetupError(f"{name} is not a setting")
            try:
                values[name] = _from_argument(self._flags[name], value)
            except argparse.ArgumentTypeError as error:
                raise SetupError(f"{name}: {error}") from None
        return values

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")

    def _refuse_empty(self, flag: _Flag, value: object) -> None:
        if isinstance(value, str) and not value.strip():
            self.error(f"{flag.action.option_strings[0]} is empty: give it a value, or leave it out")
        text = os.environ.get(flag.variable)
        if value is None and text is not None and not text.replace(",", " ").strip():
            self.error(f"{flag.variable} is set but empty: give it a value, or unset it")

    def _from_variable(self, flag: _Flag) -> object:
        """None if it is unset or empty."""
        text = os.environ.get(flag.variable, "").strip()
        if not text:
            return None
        if flag.is_switch:
            switch = text_to_bool(text)
            if switch is None:
                self.error(f"{flag.variable} must be true or false, not {text!r}")
            return switch
        try:
            if flag.many:
                return [flag.convert(part) for part in text.replace(",", " ").split()]
            return flag.convert(text)
        except argparse.ArgumentTypeError as error:
            self.error(f"{flag.variable}: {error}")


def _from_argument(flag: _Flag, value: object) -> object:
    if flag.is_switch:
        if not isinstance(value, bool):
            raise argparse.ArgumentTypeError(f"must be True or False, not {type(value).__name__}")
        return value
    if not flag.many:
        return _from_scalar(flag, value)
    if not isinstance(value, list | tuple):
        raise argparse.ArgumentTypeError(f"must be a list, not {type(value).__name__}")
    if flag.guard and not value:
        raise argparse.ArgumentTypeError("is empty: give it a value, or leave it out")
    return [_from_scalar(flag, entry) for entry in value]


def _from_scalar(flag: _Flag, value: object) -> object:
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str | int | float):
        raise argparse.ArgumentTypeError(f"must be text or a number, not {type(value).__name__}")
    if flag.guard and not str(value).strip():
        raise argparse.ArgumentTypeError("is empty: give it a value, or leave it out")
    converted = flag.convert(str(value))
    if not isinstance(value, str) and not isinstance(converted, int | float):
        raise argparse.ArgumentTypeError(f"must be text, not {type(value).__name__}")
    return converted
