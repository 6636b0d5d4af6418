"""The manual says what the product does."""

import argparse
import doctest
import re
from pathlib import Path

from router.cli.main import build_parser
from worker.server.pin_file import read_pin_file

ROOT = Path(__file__).parents[1]


def test_the_cache_walkthrough_runs():
    result = doctest.testfile(str(ROOT / "docs/cache.md"), module_relative=False)
    assert (result.failed, result.attempted > 15) == (0, True)


def test_the_example_pins_are_long_enough_to_pin(renderer):
    pins = read_pin_file(ROOT / "config/pins.yaml")
    assert [renderer.render(pin.prefix_body())[0].token_count >= 16 for pin in pins] == [True, True]


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        elif action.help != argparse.SUPPRESS:
            yield from (name for name in action.option_strings if name.startswith("--"))


def test_the_reference_has_every_flag_and_no_other():
    reference = "".join((ROOT / "docs" / page).read_text() for page in ("commands.md", "simulator.md"))
    assert set(re.findall(r"--[a-z][a-z-]+", reference)) == set(flags(build_parser()))


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text()
            headings = [re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall(r"^#+ (.*)", text, re.M)]
            assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], (page.name, anchor)
