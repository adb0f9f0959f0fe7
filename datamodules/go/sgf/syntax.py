"""The games in an SGF text, each as the nodes of its longest line. Nothing recurses, as OGS nests every move."""

import re
from collections.abc import Iterator

Node = dict[str, list[str]]
NOT_THE_FIRST_LINE = "variation"  # a mark in the root, which no property can be, as those are in capitals

_START = re.compile(r"\(\s*+;")
_TOKEN = re.compile(r"\s*+(?:([();])|([A-Za-z]++)|\[((?:[^\\\]]++|\\.)*+)(\])?)", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:\n|(.))", re.DOTALL)


def games_in(text: str) -> Iterator[list[Node] | None]:
    """None stands for a game that is not valid SGF. Text before and between games is passed over."""
    at = 0
    while start := _START.search(text, at):
        nodes, at = _game(text, start.start())
        yield nodes


def _game(text: str, at: int) -> tuple[list[Node] | None, int]:
    """Also returns where it ends. The longest line outlasts an undo, which servers store as a short first branch."""
    line: list[Node] = []
    longest: list[Node] = []
    branches: list[int] = []  # the length of the line at each open bracket
    values: list[str] | None = None  # of the property that is being read
    shared, is_valid = 0, True  # ``shared`` nodes are in both lines
    while token := _TOKEN.match(text, at):
        at, (mark, name, value, is_closed) = token.end(), token.groups()
        if value is not None:
            if not is_closed:
                return None, len(text)
            if values is None:
                is_valid = False
            else:
                values.append(_ESCAPE.sub(r"\1", value))
            continue
        is_valid &= values != []
        values = None
        if name is not None:
            is_valid &= bool(line)
            # Old files spell AB as AddBlack.
            own = "".join(filter(str.isupper, name)) or name.upper()
            values = (line[-1] if line else {}).setdefault(own, [])
        elif mark == ";":
            line.append({})
        elif mark == "(":
            branches.append(len(line))
        else:
            if len(line) > len(longest):
                line[0] |= {NOT_THE_FIRST_LINE: []} if longest else {}
                longest[shared:], shared = line[shared:], len(line)
            del line[branches.pop() :]
            shared = min(shared, len(line))
            if not branches:
                return longest if is_valid else None, at
    return None, at
