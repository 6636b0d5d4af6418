"""Tells from a template's syntax tree whether it wants a message's content as a list of parts.

The rules are the engines', also where they miss a loop: a better guess would give tokens that they do not have.
"""

from jinja2 import nodes


def loops_over_content(tree: nodes.Template) -> bool:
    messages = _message_names(tree)
    loops = list(tree.find_all(nodes.For))
    if any(_is_content(loop.iter, messages) for loop in loops):
        return True
    # Outside macros, a variable named `content` is taken at its word.
    content_names = {id(loop): {"content"} for loop in loops}
    for macro in tree.find_all(nodes.Macro):
        parameters = _content_parameters(tree, macro, messages)
        content_names |= {id(loop): parameters for loop in macro.find_all(nodes.For)}
    return any(isinstance(loop.iter, nodes.Name) and loop.iter.name in content_names[id(loop)] for loop in loops)


def content_owners(tree: nodes.Template) -> frozenset[str]:
    """Every `x` of a loop over `x.content`, whether or not it is a message."""
    owners = (_content_owner(loop.iter) for loop in tree.find_all(nodes.For))
    return frozenset(filter(None, owners))


def members_read(tree: nodes.Template) -> frozenset[str]:
    """Every `name` of an `x.name`, `x["name"]` or `x.get("name")`."""
    keys = [node.arg for node in tree.find_all(nodes.Getitem)]
    keys += (
        call.args[0] for call in tree.find_all(nodes.Call) if call.args and getattr(call.node, "attr", "") == "get"
    )
    constants = [key.value for key in keys if isinstance(key, nodes.Const) and isinstance(key.value, str)]
    return frozenset([*constants, *(node.attr for node in tree.find_all(nodes.Getattr))])


def _message_names(tree: nodes.Template) -> set[str]:
    """The variables of loops over `messages`, or over a name assigned from it."""
    lists = {"messages"}
    assignments = [pair for node in tree.find_all(nodes.Assign) for pair in _assigned(node)]
    while aliases := {target for target, source in assignments if target and source in lists} - lists:
        lists |= aliases
    targets = (_name(loop.target) for loop in tree.find_all(nodes.For) if _name(loop.iter) in lists)
    return set(filter(None, targets))


def _assigned(node: nodes.Assign) -> list[tuple[str | None, str | None]]:
    """Each name that it sets, and the name that this is set from. `ns = namespace(rest=a)` sets `ns.rest`."""
    target = _name(node.target)
    value = node.node
    if isinstance(value, nodes.Call) and _name(value.node) == "namespace":
        return [(f"{target}.{keyword.key}", _name(keyword.value)) for keyword in value.kwargs]
    return [(target, _name(value))]


def _content_parameters(tree: nodes.Template, macro: nodes.Macro, messages: set[str]) -> set[str]:
    """The parameters of `macro` to which some call passes a message's content."""
    passed: list[tuple[str, nodes.Node]] = []
    for call in tree.find_all(nodes.Call):
        if _name(call.node) == macro.name:
            passed += zip((parameter.name for parameter in macro.args), call.args, strict=False)
            passed += ((keyword.key, keyword.value) for keyword in call.kwargs)
    return {parameter for parameter, value in passed if _is_content(value, messages)}


def _is_content(node: nodes.Node, messages: set[str]) -> bool:
    return _content_owner(node) in messages


def _content_owner(node: nodes.Node) -> str | None:
    match _unwrap(node):
        case nodes.Getattr(node=owner, attr="content") | nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
            return _name(owner)
    return None


def _name(node: nodes.Node) -> str | None:
    """A variable's name, or a namespace member's, with a dot."""
    match _unwrap(node):
        case nodes.Name(name=name):
            return name
        case nodes.NSRef(name=owner, attr=member) | nodes.Getattr(node=nodes.Name(name=owner), attr=member):
            return f"{owner}.{member}"
    return None


def _unwrap(node: nodes.Node | None) -> nodes.Node | None:
    """An expression without the filters and slices around it."""
    while isinstance(node, nodes.Filter) or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)):
        node = node.node
    return node
