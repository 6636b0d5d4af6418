"""Turns what a version says into facts: short sentences, of which a later version may only add more.

For example, `{"workers": [{"rank": 0}]}` gives ".workers[].rank exists" and ".workers[].rank is a number".
"""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

_JSON_TYPES = {
    dict: "an object",
    list: "an array",
    str: "a string",
    bool: "a boolean",
    int: "a number",
    float: "a number",
}
_ADDRESS = re.compile(r"127\.0\.0\.1:\d+")  # a worker's default id, which has another port in each run


def shape_facts(value, path="", exact=()):
    """Each field and its JSON type, and the value of the fields that are named in `exact`."""
    yield f"{path} exists"
    if value is not None:
        yield f"{path} is {_JSON_TYPES[type(value)]}"
    if isinstance(value, list):
        for item in value:
            yield from shape_facts(item, f"{path}[]", exact)
    if isinstance(value, dict):
        for name, member in value.items():
            yield from shape_facts(member, f"{path}.{_ADDRESS.sub('ADDRESS', name)}", exact)
            if name in exact and member is not None:
                yield from value_facts(member, f"{path}.{name}")


def value_facts(value, path=""):
    """Every value, in its place. Objects may gain members, and arrays may not."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from value_facts(member, f"{path}.{name}")
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield f"{path} has {len(value)} items"
        for index, item in enumerate(value):
            yield from value_facts(item, f"{path}[{index}]")
    else:
        yield f"{path} = {json.dumps(value)}"


def metric_facts(text):
    """Each metric's type, and each series with its labels. A new label would split a series, so it is a change."""
    for family in text_string_to_metric_families(text):
        yield f"{family.name} is a {family.type}"
        for sample in family.samples:
            labels = ",".join(f'{name}="{value}"' for name, value in sorted(sample.labels.items()))
            yield f"{sample.name}{{{labels}}} exists"
