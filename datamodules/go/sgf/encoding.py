"""Decoding a game record, so that its moves, komi and result never depend on a guess of the encoding."""

import re
from contextlib import suppress

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import decode_text
from lightning_tasks.datamodules.go.sgf.syntax import games_in

# A character of these may end in the byte of a backslash or a bracket.
_ASIAN_ENCODINGS = ("gb18030", "cp932")
# A few Korean or Big5 characters are valid GBK too, so only the record itself can tell.
_NAMED_ENCODINGS = {"cp949": rb"(?i)CA\[(euc-?kr|cp949|ks_c)", "big5hkscs": rb"(?i)CA\[big-?5"}
_UTF8_IDEOGRAPH = re.compile(rb"[\xe3-\xed\xef][\x80-\xbf?]{2}")
_FIRST_MOVE = re.compile(rb";\s*[BW]\[")
_ASCII = bytes(range(128))
# Windows-1252 has no character for these bytes, and text that has passed through it has question marks for them.
_LOST_BYTES = re.compile(rb"[\x81\x8d\x8f\x90\x9d]")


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
