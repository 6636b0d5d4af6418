"""A program written against the released `warmroute` package runs unchanged, and gets the same results."""

import re

import pytest

from tests.compat import released_docs
from tests.compat.facts import value_facts
from tests.compat.versions import CURRENT, VERSIONS, in_parallel

pytestmark = pytest.mark.compat


@pytest.fixture(scope="module")
def reports(tiny_model):
    documented = released_docs.first_column("cache.md", "The Python API")
    calls = [call.partition("(")[0].replace("engine.", "Engine.") for call in documented]
    return in_parallel(lambda version: version.script("describe_api.py", tiny_model, *calls), VERSIONS)


def signature_facts(report):
    yield from (f"warmroute.{name} exists" for name in report["names"])
    for call, parameters in report["signatures"].items():
        for position, parameter in enumerate(parameters):
            name = parameter["name"]
            if parameter["by_position"]:
                yield f"{call} takes {name} at position {position}"
            if parameter["by_keyword"]:
                yield f"{call} takes {name} by keyword"
            if parameter["default"]:
                yield f"{call} gives {name} the default {parameter['default']}"
        yield f"{call} requires {[each['name'] for each in parameters if not each['default']]}"


def test_every_name_takes_the_same_arguments(assert_kept, reports):
    assert_kept(*map(signature_facts, reports))


def test_prompts_have_the_same_tokens(assert_kept, reports):
    assert_kept(*([f"{name} has the tokens {ids}" for name, ids in report["tokens"].items()] for report in reports))


@pytest.mark.parametrize("part", ["hashes", "engine", "errors"])
def test_the_same_calls_give_the_same_results(assert_kept, reports, part):
    assert_kept(*(value_facts(report[part], part) for report in reports))


@pytest.mark.usefixtures("smollm2")
def test_the_released_cache_walkthrough_runs():
    done = CURRENT.run_python("-m", "doctest", "--verbose", released_docs.RELEASE_FILES / "docs/cache.md")
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) == released_docs.page("cache.md").count("\n>>> ")
