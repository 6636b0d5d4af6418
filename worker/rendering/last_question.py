"""Finds, in a template's source, a search for the last question.

Templates of reasoning models, such as Qwen3's, make one, and then drop the reasoning of all messages before it.
"""

from itertools import pairwise

from jinja2 import nodes
from msgspec import Struct

_MESSAGES = nodes.Name("messages", "load")
_BACKWARDS = nodes.Getitem(_MESSAGES, nodes.Slice(None, None, nodes.Neg(nodes.Const(1))), "load")
_LAST_POSITION = nodes.Sub(nodes.Filter(_MESSAGES, "length", [], [], None, None), nodes.Const(1))
POSITION = nodes.Getattr(nodes.Name("loop", "load"), "index0", "load")


class Search(Struct, frozen=True):
    """Two statements that write nothing, and leave the position of the last message that passes `test` in `result`."""

    declaration: nodes.Node
    loop: nodes.For
    test: nodes.Expr  # of the loop's variable alone
    namespace: str
    member: str

    @property
    def result(self) -> nodes.Node:
        return nodes.Getattr(nodes.Name(self.namespace, "load"), self.member, "load")


def find_search(tree: nodes.Template) -> Search | None:
    for declaration, loop in pairwise(tree.body):
        match declaration, loop:
            case (
                nodes.Assign(target=nodes.Name(name=name), node=nodes.Call(node=nodes.Name(name="namespace")) as call),
                nodes.For(target=nodes.Name(name=message), test=None, else_=[], recursive=False) as loop,
            ):
                found = _forwards(loop, name) or _backwards(loop, name, call)
                if found and _reads_only(found[0], message):
                    return Search(declaration, loop, found[0], name, found[1])
    return None


def _forwards(loop: nodes.For, namespace: str) -> tuple[nodes.Expr, str] | None:
    """Each question overwrites the member. Gives the test and that member."""
    match loop.body:
        case [nodes.If(body=[nodes.Assign(target=nodes.NSRef() as target, node=value)], elif_=[], else_=[]) as branch]:
            if loop.iter == _MESSAGES and target.name == namespace and value == POSITION:
                return _as_expression(branch.test), target.attr
    return None


def _backwards(loop: nodes.For, namespace: str, declaration: nodes.Call) -> tuple[nodes.Expr, str] | None:
    """The first question from the end sets the member, and clears a flag that the test begins with."""
    match loop.body:
        case [
            nodes.Assign(target=nodes.Name(name=index), node=position),
            nodes.If(body=[nodes.Assign(target=nodes.NSRef() as flag), _] as steps, elif_=[], else_=[]) as branch,
        ] if loop.iter == _BACKWARDS and position == nodes.Sub(_LAST_POSITION, POSITION):
            test = _without_first(branch.test, nodes.Getattr(nodes.Name(namespace, "load"), flag.attr, "load"))
            is_set = nodes.Keyword(flag.attr, nodes.Const(True)) in declaration.kwargs
            for member in (keyword.key for keyword in declaration.kwargs if keyword.key != flag.attr):
                clear = nodes.Assign(nodes.NSRef(namespace, flag.attr), nodes.Const(False))
                keep = nodes.Assign(nodes.NSRef(namespace, member), nodes.Name(index, "load"))
                if test and is_set and steps == [clear, keep] and loop.target != nodes.Name(index, "store"):
                    return test, member
    return None


def _without_first(test: nodes.Node, first: nodes.Node) -> nodes.Expr | None:
    """`b and c`, for `first and b and c`."""
    if not isinstance(test, nodes.And):
        return None
    if test.left == first:
        return test.right
    left = _without_first(test.left, first)
    return nodes.And(left, test.right, lineno=test.lineno, environment=test.environment) if left else None


def _as_expression(test: nodes.Node) -> nodes.Expr:
    assert isinstance(test, nodes.Expr)
    return test


def _reads_only(test: nodes.Expr, name: str) -> bool:
    whole = nodes.Output([test])
    is_random = any(each.name == "random" for each in whole.find_all(nodes.Filter))
    return not is_random and all(each.name == name for each in whole.find_all(nodes.Name))
