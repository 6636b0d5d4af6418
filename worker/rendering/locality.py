"""Decides from a template's source whether the middle of a conversation can affect how its end is rendered.

A local template has one loop over the messages. What it writes for each depends only on that message, its two
neighbours, whether its position is even, the first `HEAD_MESSAGES` messages, the other variables, the date, and on
which side of the last question it is. Anything that is not recognised counts against the template.
"""

import re

from jinja2 import nodes

from .last_question import POSITION, Search

HEAD_MESSAGES = 4

_STATEFUL_NAMES = ("strftime_now", "lipsum", "cycler", "joiner", "namespace", "self")
_DAY_PATTERN = re.compile(r"([^%]|%-?[aAbBdDeFjmyY])*")  # for strftime, with nothing that changes within a day
_LAZY_FILTERS = "batch items map reject rejectattr reverse select selectattr slice unique".split()
_NEAR = ("first", "last", "previtem", "nextitem")
_NEIGHBOURS = (POSITION, nodes.Add(POSITION, nodes.Const(1)), nodes.Sub(POSITION, nodes.Const(1)))


def is_local(tree: nodes.Template, search: Search | None) -> bool:
    return _Survey(tree, search).is_local


class _Survey:
    """Walks a template's syntax tree, and accepts only the constructs that are known to keep it local."""

    def __init__(self, tree: nodes.Template, search: Search | None) -> None:
        self._search = search
        self._stateful_names = (*_STATEFUL_NAMES, search.namespace) if search else _STATEFUL_NAMES
        self._lists = {"messages"}  # and its other names
        for _ in range(2):  # a macro may read a name that only later comes to stand for the messages
            self._loops = 0  # over the messages
            self._dropped = 0  # leading messages that slices such as `messages[1:]` leave out
            self._farthest = 0  # the highest constant index, as in `messages[0]`
            allowed = all(map(self._statement, tree.body))
        self.is_local = allowed and self._loops == 1 and self._dropped + self._farthest < HEAD_MESSAGES - 1
        if search and self._dropped:  # its positions would not be those of the messages
            self.is_local = False

    def _statement(self, node: nodes.Node) -> bool:
        """One that writes straight to the prompt, at most once."""
        if self._search and (node is self._search.declaration or node is self._search.loop):
            return not self._loops
        match node:
            case nodes.If():
                return self._test(node.test, None) and all(map(self._statement, (*node.body, *node.elif_, *node.else_)))
            case nodes.For(iter=nodes.Name(name=name), test=None, recursive=False) if name in self._lists:
                self._loops += 1
                return all(self._part(child, name) for child in (node.target, *node.body, *node.else_))
            case nodes.Assign(target=nodes.Name(name=alias), node=value) if not self._loops:
                dropped = self._dropped_by(value)
                if dropped is not None:
                    self._lists.add(alias)
                    self._dropped += dropped
                    return True
        return self._part(node, None)

    def _dropped_by(self, node: nodes.Node) -> int | None:
        """For the messages, or a slice of them up to their end, how many it leaves out."""
        match node:
            case nodes.Name(name=name) if name in self._lists:
                return 0
            case nodes.Getitem(arg=nodes.Slice(start=nodes.Const(value=int(start)), stop=None, step=None)):
                return start if start >= 0 and self._dropped_by(node.node) == 0 else None
        return None

    def _test(self, node: nodes.Node, looped: str | None) -> bool:
        if isinstance(node, nodes.And | nodes.Or | nodes.Not):
            return all(self._test(child, looped) for child in node.iter_child_nodes())
        return self._dropped_by(node) == 0 or self._part(node, looped)

    def _part(self, node: nodes.Node, looped: str | None) -> bool:
        """`looped` names the list, wherever `loop` is the loop over the messages."""
        match node:
            case nodes.Name(name=name):
                return not (name in self._lists or name in self._stateful_names or (looped and name == "loop"))
            case nodes.Test(node=nodes.Name(name="strftime_now"), name="defined" | "undefined"):
                return True
            case nodes.Call(node=nodes.Name(name="strftime_now"), args=[nodes.Const(value=str(pattern))]):
                return _DAY_PATTERN.fullmatch(pattern) is not None
            case nodes.NSRef() | nodes.Filter(name="random"):
                return False
            case nodes.Break():
                return not looped
            case nodes.Assign() if any(each.name in _LAZY_FILTERS for each in node.find_all(nodes.Filter)):
                return False
            case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value=int(index))) if name in self._lists:
                self._farthest = max(self._farthest, index)
                return index >= 0
            case nodes.Getitem(node=nodes.Name(name=name)) if name == looped:
                return node.arg in _NEIGHBOURS
            case nodes.Getattr(node=nodes.Name(name="loop")) if node.attr in _NEAR:
                return True
            case nodes.Mod(right=nodes.Const(value=2)) if node.left == POSITION:
                return True
            case nodes.Compare(expr=value, ops=[nodes.Operand(expr=nodes.Const(value=0))]) if self._is_count(value):
                return True
            case nodes.Compare(expr=one, ops=[nodes.Operand(expr=other)]) if looped and self._is_side(one, other):
                return True
            case nodes.For():
                outside = all(self._part(child, looped) for child in (node.iter, node.test, *node.else_) if child)
                return outside and all(self._part(child, None) for child in (node.target, *node.body))
        return all(self._part(child, looped) for child in node.iter_child_nodes())

    def _is_side(self, one: nodes.Node, other: nodes.Node) -> bool:
        """Whether these are a message's position and the last question's."""
        result = self._search.result if self._search else None
        return (one, other) in ((POSITION, result), (result, POSITION))

    def _is_count(self, node: nodes.Node) -> bool:
        if isinstance(node, nodes.Filter) and node.name == "length" and node.node:
            return self._dropped_by(node.node) == 0
        return node == POSITION
