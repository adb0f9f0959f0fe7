"""Decoding an SGF file, and parsing its games into the nodes that were played.

Moves, komi and result never depend on a guess of the encoding. Nothing recurses, as OGS nests every move.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import decode_text

Node = dict[str, list[str]]
# FF[4]'s game-info properties that we read, with those that Fox adds for its clock.
GAME_INFO = frozenset(("BR", "DT", "GC", "HA", "KM", "OT", "PB", "PC", "PW", "RE", "RU", "TC", "TM", "TT", "WR"))
_OF_ROOT = GAME_INFO | {"AP", "CA", "FF", "GM", "SZ"}
_CLOCK = {"BL", "WL"}

# Some servers leave out the opening bracket or the semicolon after it.
_START = re.compile(r"\(\s*+;|(?:\A|[(;\n])\s*+(?=(?:AP|CA|FF|GM|SZ)\[)")
_TOKEN = re.compile(r"\s*+(?:([();])|([A-Za-z]++)|\[((?:[^\\\]]++|\\.)*+)(\])?)", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:\n|(.))", re.DOTALL)
# A character of these may end in the byte of a backslash or a bracket.
_ASIAN_ENCODINGS = ("gb18030", "cp932")
# A few Korean or Big5 characters are valid GBK too, so only the record itself can tell.
_NAMED_ENCODINGS = {"cp949": rb"(?i)CA\[(euc-?kr|cp949|ks_c)", "big5hkscs": rb"(?i)CA\[big-?5"}
_UTF8_IDEOGRAPH = re.compile(rb"[\xe3-\xed\xef][\x80-\xbf?]{2}")
_FIRST_MOVE = re.compile(rb";\s*[BW]\[")
_ASCII = bytes(range(128))
# Windows-1252 has no character for these bytes, and text that has passed through it has question marks for them.
_LOST_BYTES = re.compile(rb"[\x81\x8d\x8f\x90\x9d]")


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


def record_text(raw: bytes, name: str) -> str:
    """Decode a file, or raise an InputError if it is not text. A damaged byte spoils only its name or comment."""
    if b"\0" in raw:
        return decode_text(raw, name, reads="SGF records")
    # This reading keeps every bracket, whatever the other bytes are.
    plain = raw.decode("utf-8-sig", "replace")
    if "\ufffd" not in plain or _is_damaged_utf8(raw):
        return plain
    with suppress(InputError):
        named = tuple(encoding for encoding, mark in _NAMED_ENCODINGS.items() if re.search(mark, raw))
        guessed = decode_text(raw, name, named or _ASIAN_ENCODINGS)
        is_alike = all(guessed.count(mark) == plain.count(mark) for mark in "]\\")
        gained = 0 if is_alike else _properties_in(guessed) - _properties_in(plain)
        # The names may be in UTF-8 where a comment is not.
        if gained > 0 or (gained == 0 and not _is_damaged_utf8(_FIRST_MOVE.split(raw, maxsplit=1)[0])):
            return guessed
    return plain


def spellings(player: str) -> set[str]:
    """Return a name in one letter case, and also as it reads in Fox's archives, which have lost some of its bytes."""
    damaged = _LOST_BYTES.sub(b"?", player.strip().encode(errors="replace")).decode(errors="replace")
    return {player.strip().casefold(), damaged.casefold()}


def _is_damaged_utf8(raw: bytes) -> bool:
    """Return whether nearly all that is not ASCII has the form of Chinese, Japanese or Korean in UTF-8."""
    return len(b"".join(_UTF8_IDEOGRAPH.findall(raw))) > 0.9 * len(raw.translate(None, _ASCII))


def _properties_in(text: str) -> int:
    """Count a text's properties. A wrong encoding swallows or escapes a bracket, and so loses some of them."""
    return sum(len(node) for nodes in games_in(text) for node in nodes or ())
