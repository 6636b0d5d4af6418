"""Every flag and variable of the release's parser is still read, with the same defaults and values.

Each call here ends while its arguments are parsed, so no command gets to open a port or call one.
"""

import re

import pytest

from tests.compat import released_docs
from tests.compat.versions import CURRENT, RELEASED, VERSIONS, in_parallel

pytestmark = pytest.mark.compat

UNKNOWN_FLAG = "--no-such-flag"


@pytest.fixture(scope="module")
def commands():
    return RELEASED.script("describe_parser.py")


def help_facts(version, command):
    text = version.run(*command.split(), "--help", variables={"COLUMNS": 1000}).stdout
    for entry in re.split(r"\n  (?=-)", text)[1:]:
        flag = re.search(r"--[\w-]+", entry)[0]
        yield f"warmroute {command} has {flag}"
        if default := re.search(r"\(default: (\S+|\d+ .iB)\)", entry):  # a value, and not a description of one
            yield f"warmroute {command} {flag} defaults to {default[1].removesuffix('.0')}"


def parse(name, command, arguments=(), variables=None):
    """The current version's complaint, which is about `UNKNOWN_FLAG` alone if all else is accepted."""
    choice = [word for flag in command["flags"] if flag["is_exclusive"] for word in (flag["name"], "x")][:2]
    done = CURRENT.run(*name.split(), *command["operands"], *choice, UNKNOWN_FLAG, *arguments, variables=variables)
    assert done.returncode == 2, done.stderr
    return done.stderr


def is_accepted(complaint):
    return re.findall(r"--[\w-]+|WARMROUTE_\w+", complaint.replace("--help", "")) == [UNKNOWN_FLAG]


def with_flags(commands):
    return {name: command for name, command in commands.items() if name and command["flags"]}


def test_the_released_parser_has_every_flag_that_the_reference_names(commands):
    documented = set(
        re.findall(r"--[a-z][a-z-]+", released_docs.page("commands.md") + released_docs.page("simulator.md"))
    )
    assert {flag["name"] for command in commands.values() for flag in command["flags"]} == documented - {"--help"}


def test_every_command_lists_its_flags_with_the_same_defaults(assert_kept, commands):
    def facts(version):
        return {fact for command in commands for fact in help_facts(version, command)}

    assert_kept(*in_parallel(facts, VERSIONS))


def test_every_flag_takes_its_choices_and_both_ends_of_its_range(assert_kept, commands):
    def uses(flag):
        if flag["is_switch"]:
            return [[flag["name"]]]
        count = 2 if flag["takes_several"] else 1
        return [[flag["name"], *[value] * count] for value in flag["values"] or ["header:x"]]

    released, current = [], []
    for name, command in with_flags(commands).items():
        every_use = [use for flag in command["flags"] if not flag["is_exclusive"] for use in uses(flag)]
        accepted = every_use
        if not is_accepted(parse(name, command, [word for use in every_use for word in use])):
            accepted = [use for use in every_use if is_accepted(parse(name, command, use))]
        released += [f"warmroute {name} takes {' '.join(use)}" for use in every_use]
        current += [f"warmroute {name} takes {' '.join(use)}" for use in accepted]
    assert_kept(released, current)


def test_every_variable_takes_a_value_of_its_flag(assert_kept, commands):
    released, current = [], []
    for name, command in with_flags(commands).items():
        flags = [flag for flag in command["flags"] if flag["variable"]]
        variables = {
            flag["variable"]: "true" if flag["is_switch"] else [*flag["values"], "header:x"][0] for flag in flags
        }
        complaint = parse(name, command, variables=variables)
        facts = {variable: f"warmroute {name} takes {variable}={value}" for variable, value in variables.items()}
        released += facts.values()
        current += [fact for variable, fact in facts.items() if not re.search(rf"{variable}\b", complaint)]
    assert_kept(released, current)


def test_every_variable_with_a_rule_is_read_and_refused_by_name(assert_kept, commands):
    """A variable that takes any text shows only in what it does: see test_text_variables.py and the tours."""
    readers = {}
    for name, command in commands.items():
        for flag in command["flags"]:
            if flag["variable"] and (flag["is_switch"] or flag["values"]):
                readers.setdefault(flag["variable"], name)

    def is_read(variable):
        name = readers[variable]
        return variable in parse(name, commands[name], variables={variable: "nonsense"})

    read = [variable for variable, found in zip(readers, in_parallel(is_read, readers), strict=True) if found]
    assert_kept([f"{variable} is read" for variable in readers], [f"{variable} is read" for variable in read])
