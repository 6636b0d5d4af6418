import pytest

from worker.rendering.template import ChatTemplate


def looping(inside="", before="", after=""):
    return before + "{% for m in messages %}{{ m.content }}" + inside + "{% endfor %}" + after


def searching(test="m.role == 'user'", step="{% set s.at = loop.index0 %}"):
    return (
        "{% set s = namespace(at=0) %}{% for m in messages %}{% if " + test + " %}" + step + "{% endif %}{% endfor %}"
    )


@pytest.mark.parametrize(
    "source",
    [
        looping(),
        looping(before="{% if strftime_now is defined %}{% set day = strftime_now('%-d %b %Y') %}{% endif %}"),
        looping("{{ loop.index0 > s.at }}{{ s.at == loop.index0 }}", before=searching()),
        looping("{{ loop.first }}{{ loop.last }}{{ loop.previtem }}{{ loop.nextitem }}"),
        looping("{{ loop.index0 % 2 }}{{ loop.index0 == 0 }}{{ messages[loop.index0 + 1] }}"),
        looping("{% for part in m.content %}{{ loop.index }}{% break %}{% endfor %}"),
        looping(before="{% if messages and messages | length > 0 %}{{ messages[0].role }}{% endif %}"),
        "{% set rest = messages[1:] %}{% for m in rest %}{{ m }}{% endfor %}",
    ],
)
def test_a_template_that_looks_only_nearby_is_local(source):
    assert ChatTemplate(source).is_local


@pytest.mark.parametrize(
    "source",
    [
        "no loop",
        looping("{{ s.at }}", before=searching()),
        looping("{{ loop.index0 > s.at - 9 }}", before=searching()),
        looping("{{ loop.index0 > s.at }}", before=searching("m.role == 'user' and not s.at")),
        looping("{{ loop.index0 > s.at }}", before=searching("loop.index0 == 9")),
        looping("{{ loop.index0 > s.at }}", before=searching(step="{% set s.at = loop.revindex %}")),
        looping("{{ loop.index0 > s.at }}", before=searching(step="{% set s.at = loop.index0 %}?")),
        looping("{{ loop.index0 > s.at }}", before="{% set messages = messages[1:] %}" + searching()),
        looping() + looping(),
        looping("{{ loop.index }}"),
        looping("{{ loop.revindex }}"),
        looping("{{ loop.index0 % 3 }}"),
        looping("{{ loop.index0 == 9 }}"),
        looping("{{ loop.cycle(1, 2, 3) }}"),
        looping("{{ messages[loop.index0 - 2] }}"),
        looping("{{ messages[-1] }}"),
        looping("{% if m.stop %}{% break %}{% endif %}"),
        looping("{% set seen.role = m.role %}", before="{% set seen = namespace() %}"),
        looping("{{ numbers | first }}", before="{% set numbers = range(99) | select %}"),
        looping(before="{{ messages[7] }}"),
        looping(before="{{ strftime_now('%S') }}"),
        looping(before="{{ strftime_now('%d %H') }}"),
        looping(before="{{ strftime_now(pattern) }}"),
        looping(before="{% set now = strftime_now %}"),
        looping(after="{{ messages | length }}"),
        "{% for m in messages if m.content %}{{ m }}{% endfor %}",
        "{% for m in messages | reverse %}{{ m }}{% endfor %}",
        "{% set all %}" + looping() + "{% endset %}{{ all | length }}",
        "{% macro size() %}{{ rest | length }}{% endmacro %}{% set rest = messages %}" + looping("{{ size() }}"),
    ],
)
def test_a_template_that_may_look_further_is_not(source):
    assert not ChatTemplate(source).is_local
