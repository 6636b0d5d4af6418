import jinja2
import pytest

from worker.rendering.content_loops import loops_over_content

MACRO = "{% macro show(label, content) %}{% for part in content %}{% endfor %}{% endmacro %}"


def loop(variable, over, body=""):
    return f"{{% for {variable} in {over} %}}{body}{{% endfor %}}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (loop("m", "messages", "{{ m.content }}"), False),
        (loop("m", "messages", loop("p", "m.content")), True),
        (loop("m", "messages", loop("p", "m['content'] | selectattr('text')")), True),
        (loop("m", "messages", loop("p", "m.tool_calls")), False),
        (loop("d", "documents", loop("p", "d.content")), False),
        ("{% set a = messages[1:] %}{% set b = a | list %}" + loop("m", "b", loop("p", "m.content")), True),
        (loop("m", "messages", "{% set content = m.content %}" + loop("p", "content")), True),
        ("{% set ns = namespace(rest=messages[1:]) %}" + loop("m", "ns.rest", loop("p", "m.content")), True),
        ("{% set ns = namespace() %}{% set ns.rest = messages %}" + loop("m", "ns.rest", loop("p", "m.content")), True),
        ("{% set ns = namespace(a=messages, b=documents) %}" + loop("m", "ns.b", loop("p", "m.content")), False),
        (MACRO + loop("m", "messages", "{{ show(m.role, m.content) }}"), True),
        (MACRO + loop("m", "messages", "{{ show(content=m.content) }}"), True),
        (MACRO + loop("m", "messages", "{{ show(m.content, m.tool_calls) }}"), False),
    ],
)
def test_only_a_loop_over_a_messages_content_asks_for_parts(source, expected):
    assert loops_over_content(jinja2.Environment().parse(source)) is expected
