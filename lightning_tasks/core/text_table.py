"""Tables of text for a terminal."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], *notes: str, numeric: bool = True, indent: str = "  ") -> str:
    """Return rows of cells as lines with aligned columns, followed by the notes.

    The first column is aligned on the left. The others are aligned on the right if they are ``numeric``.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pad = str.rjust if numeric else str.ljust
    lines = ["  ".join([first.ljust(widths[0]), *map(pad, cells, widths[1:])]) for first, *cells in rows]
    return "\n".join(f"{indent}{line}".rstrip() for line in (*lines, *notes))
