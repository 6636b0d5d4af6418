"""A YAML document as a bounded tree that keeps each value's line and its text as written."""

import re
from dataclasses import dataclass, field

import yaml

from .text_files import TextError
from .yaml_text import as_yaml

MAX_DEPTH = 64
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map|merge)")
# A quotation that is the whole text, or that a comma or a comment has cut short. Prose goes on after its first one.
_CURLY_QUOTED = re.compile(
    r"""
    [\u201c\u201d\u201e] (?: [^\u201c\u201d] | \u201c [^\u201c\u201d]*+ \u201d )*+ [\u201c\u201d]?
    | \u00ab [^\u00bb]*+ \u00bb?
    | [\u2018\u201a] [^\u2018\u2019]*+
    | [\u2018\u2019\u201a] [^\u2018]* [\u2018\u2019]  # the closing quote is also the apostrophe
    """,
    re.VERBOSE,
)
CURLY_QUOTES_HINT = (
    "is in curly quotes, which YAML does not read as quotes: "
    "use straight ones, or put straight ones around them if they are part of the text"
)
_SYNTAX_HINTS = (
    (r"^ *(- +)*\t", "this line is indented with a tab; YAML allows only spaces"),
    (r"^```", "this line is a Markdown fence, which is not part of the YAML"),
    (r"[\[{,][^\"']*\$\{", "inside [ ] or { }, ${...} needs quotes"),
    (r"[\u201c\u201d\u2018\u2019]", "this line has curly quotes, which YAML does not read as quotes"),
    (r"^(<{7}|={7}|>{7})", "this line is the marker of a merge conflict"),
)


@dataclass(slots=True)
class Scalar:
    """A YAML scalar, as the text that was written. Its reader decides whether it is a number or a boolean."""

    line: int
    text: str
    bare: bool  # without quotes, so that it may stand for a number, a boolean or null

    @property
    def null(self) -> bool:
        return self.bare and self.text in ("", "~", "null", "Null", "NULL")


@dataclass(slots=True)
class Items:
    """A YAML sequence."""

    line: int
    items: list["Node"] = field(default_factory=list)


@dataclass(slots=True)
class Members:
    """A YAML mapping, with the line of each key."""

    line: int
    values: dict[str, "Node"] = field(default_factory=dict)
    key_lines: dict[str, int] = field(default_factory=dict)


Node = Scalar | Items | Members


def in_curly_quotes(text: str) -> bool:
    """Whether a bare text has the quotes that word processors and chat programs put in place of straight ones."""
    return _CURLY_QUOTED.fullmatch(text) is not None


def parse_tree(text: str, max_bytes: int) -> tuple[Node, list[TextError]]:
    """The tree, with merge keys applied, and the faults that did not stop the reading. Raises one that did."""
    builder = _Builder(as_yaml(text), max_bytes)
    try:
        return builder.document(), builder.faults
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.removesuffix("\n").split("\n")) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.index(chr(error.character))) + 1
        raise TextError(line, f"YAML does not allow the control character U+{error.character:04X}") from None


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> TextError:
    line = min(error.problem_mark.line + 1, len(lines)) if error.problem_mark else 0
    began = min(error.context_mark.line + 1, len(lines)) if error.context_mark else 0
    problem = error.problem or "this is not YAML"
    if error.context == "while scanning a simple key":  # the parser notices only at the next line
        line = began
        problem = "expected `key: value`, with a space after the colon"
    elif error.context and began != line:
        problem += f" ({error.context} from line {began})"
    elif problem.startswith("mapping values are not allowed"):
        problem += "; check the indentation, and put quotes around a value that holds `: `"
    hints = [hint for pattern, hint in _SYNTAX_HINTS if re.search(pattern, lines[line - 1][:1000])]
    if odd := next((number for number in range(line, 0, -1) if "\xa0" in lines[number - 1]), None):
        hints.append(f"line {odd} has non-breaking spaces, which YAML does not read as spaces")
    return TextError(line, "; ".join([problem, *hints[:1]]))


class _Builder:
    """Builds the tree from the parser's events.

    An alias shares its node but counts as a copy, so no walk of the tree can cost more than the limits allow.
    """

    def __init__(self, text: str, max_bytes: int) -> None:
        self.faults: list[TextError] = []
        self._events = yaml.parse(text, _LOADER)
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}  # with its values, characters and height
        self._max_values = max_bytes // 16
        self._max_characters = max_bytes * 4
        self._values = 0
        self._characters = 0
        self._deepest = 0

    def document(self) -> Node:
        root: Node = Scalar(0, "", True)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 0)
                if isinstance(root, Scalar) and root.null:
                    root = node
                elif not (isinstance(node, Scalar) and node.null):
                    raise TextError(node.line, "a second document starts here, after `---`; the file may hold only one")
        return root

    def _count(self, line: int, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise TextError(line, f"the file is nested too deeply: the limit is {MAX_DEPTH} levels")
        if self._values > self._max_values or self._characters > self._max_characters:
            limits = f"{self._max_values:,} values or {self._max_characters:,} characters"
            raise TextError(line, f"with its aliases written out, the file has over {limits}")

    def _node(self, event: yaml.NodeEvent, depth: int) -> Node:
        line = event.start_mark.line + 1 if event.start_mark else 0
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise TextError(line, "this alias names no anchor above it; text that starts with * needs quotes")
            node, values, characters, height = self._anchors[event.anchor]
            self._count(line, values, characters, depth + height)
            return node
        values = self._values
        characters = self._characters
        deepest = self._deepest
        self._deepest = depth
        node = self._written_node(event, line, depth)
        if event.anchor is not None:
            if isinstance(node, Scalar) and node.bare and not node.text:
                self.faults.append(TextError(line, "this anchor has no value; text that starts with & needs quotes"))
            size = (self._values - values, self._characters - characters, self._deepest - depth)
            self._anchors[event.anchor] = (node, *size)
        self._deepest = max(self._deepest, deepest)
        return node

    def _written_node(self, event: yaml.NodeEvent, line: int, depth: int) -> Node:
        tag = getattr(event, "tag", None)
        if tag and not _STANDARD_TAG.fullmatch(tag):
            self.faults.append(TextError(line, "tags are not supported; text that starts with ! needs quotes"))
        if isinstance(event, yaml.ScalarEvent):
            self._count(line, 1, len(event.value), depth)
            return Scalar(line, event.value, not tag.endswith(":str") if tag else not event.style)
        self._count(line, 1, 0, depth)
        children = []
        for child in self._events:
            if not isinstance(child, yaml.NodeEvent):  # the end of this sequence or mapping
                break
            children.append(self._node(child, depth + 1))
        return Items(line, children) if isinstance(event, yaml.SequenceStartEvent) else self._members(line, children)

    def _members(self, line: int, children: list[Node]) -> Members:
        members = Members(line)
        merged = list[Node]()
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Scalar):
                self.faults.append(TextError(key.line, "a key must be text; text that starts with { needs quotes"))
            elif key.bare and in_curly_quotes(key.text):
                raise TextError(key.line, f"a key {CURLY_QUOTES_HINT}")
            elif key.bare and key.text == "<<":
                merged += value.items if isinstance(value, Items) else [value]
            elif key.text in members.values:
                first = members.key_lines[key.text]
                self.faults.append(TextError(key.line, f"the key {key.text[:60]!r} is repeated from line {first}"))
            else:
                members.values[key.text] = value
                members.key_lines[key.text] = key.line
        for source in merged:
            if isinstance(source, Members):
                for name, value in source.values.items():
                    members.values.setdefault(name, value)
                    members.key_lines.setdefault(name, source.key_lines[name])
            else:
                self.faults.append(TextError(line, "`<<` merges only mappings, as in `<<: *defaults`"))
        return members
