"""The games in an SGF text, each as the nodes that were played. Nothing recurses, as OGS nests every move."""

import re
from collections.abc import Iterator

Node = dict[str, list[str]]
# FF[4]'s game-info properties that we read, with those that Fox adds for its clock.
GAME_INFO = frozenset(("BR", "DT", "GC", "HA", "KM", "OT", "PB", "PC", "PW", "RE", "RU", "TC", "TM", "TT", "WR"))
_OF_ROOT = GAME_INFO | {"AP", "CA", "FF", "GM", "SZ"}
_CLOCK = {"BL", "WL"}

# Some servers leave out the opening bracket or the semicolon after it.
_START = re.compile(r"\(\s*+;|(?:\A|[(;\n])\s*+(?=(?:AP|CA|FF|GM|SZ)\[)")
_TOKEN = re.compile(r"\s*+(?:([();])|([A-Za-z]++)|\[((?:[^\\\]]++|\\.)*+)(\])?)", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:\n|(.))", re.DOTALL)


def games_in(text: str) -> Iterator[list[Node] | None]:
    """Yield the games of a text, with None for one that is not valid SGF.

    Text before and between games is skipped. So are the branches of a game whose brackets do not match, which would
    look like games on an empty board.
    """
    at, is_first, follows_damage = 0, True, False
    while start := _START.search(text, at):
        nodes, at = _game(text, start.end(), has_bracket="(" in start[0])
        if nodes and not is_first and not nodes[0].keys() & _OF_ROOT and (follows_damage or nodes[0].keys() & {*"BW"}):
            continue
        is_first, follows_damage = False, nodes is None
        yield nodes


def _game(text: str, at: int, has_bracket: bool) -> tuple[list[Node] | None, int]:
    """Return the main line of the game whose first node begins at ``at``, and the place where the game ends.

    A server stores an undo as a short first branch, so a later branch takes over if it is longer and has the players'
    clocks, which a review's variations lack.
    """
    line: list[Node] = [{}]
    played: list[Node] = []
    branches = [0]  # the length of the line at each open bracket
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
            # Old files spell AB as AddBlack.
            short_name = "".join(filter(str.isupper, name)) or name.upper()
            values = line[-1].setdefault(short_name, [])
        elif mark == ";":
            line.append({})
        elif mark == "(":
            branches.append(len(line))
        else:
            if len(line) > len(played) and (not played or line[shared].keys() & _CLOCK):
                played[shared:], shared = line[shared:], len(line)
            del line[branches.pop() :]
            shared = min(shared, len(line))
            if not branches:
                return played if is_valid else None, at
    lacks_both_brackets = not has_bracket and len(branches) == 1 and not text[at : at + 100].strip()
    return (played or line) if lacks_both_brackets and is_valid else None, at
