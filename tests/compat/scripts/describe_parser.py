"""Prints the release's commands and flags as JSON. It reads private code, so only the release can run it."""

import argparse
import inspect
import json
import math

from router.cli.main import build_parser

SAMPLES = {"--resize": ["600:+4", "900:-2"]}


def commands(parser, words=()):
    yield " ".join(words), parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from commands(command, (*words, name))


def bounds(action):
    """The least and the greatest value of a numeric flag."""
    closure = inspect.getclosurevars(action.type).nonlocals if inspect.isfunction(action.type) else {}
    return [str(value) for value in closure.values() if value != math.inf]


def describe(parser):
    with_variables = [action for action, _, _ in parser._flags]
    exclusive = [action for group in parser._mutually_exclusive_groups for action in group._group_actions]
    flags = []
    for action in parser._actions:
        if not action.option_strings or action.help == argparse.SUPPRESS or action.dest == "help":
            continue
        [name] = action.option_strings
        values = list(action.choices or bounds(action) or SAMPLES.get(name, ()))
        flags.append(
            {
                "name": name,
                "variable": f"WARMROUTE_{action.dest.upper()}" if action in with_variables else None,
                "is_switch": action.nargs == 0,
                "takes_several": action.nargs == "+",
                "is_exclusive": action in exclusive,
                "values": values,
            }
        )
    operands = [action for action in parser._actions if not action.option_strings and action.nargs is None]
    return {"flags": flags, "operands": [(action.choices or ["x"])[0] for action in operands]}


print(json.dumps({name: describe(parser) for name, parser in commands(build_parser())}))
