"""Ink in XML: InkML, and the line strokes and whole forms of IAM-OnDB."""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import read_text
from lightning_tasks.datamodules.handwriting.inkml import Recording, inkml_recordings
from lightning_tasks.datamodules.handwriting.strokes import word_of

SUFFIXES = (".inkml", ".xml")
_MAX_BYTES = 50_000_000
_READS = "InkML, or a stroke file of IAM-OnDB"


def ink_items(path: Path, is_named: bool = True) -> Iterator[dict[str, Any]]:
    """Yield an XML file's recordings as JSON would give them. Other XML is an error only if the user named the file."""
    try:
        root = ElementTree.fromstring(read_text(path, _MAX_BYTES, _READS).lstrip())
    except ElementTree.ParseError as error:
        refuse_other_kind(path, _READS, expected=("XML", "HTML"))  # any DOCTYPE is taken for HTML
        raise InputError(f"{path}: is not valid XML ({error}). Mend it, or remove the file.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    if root.tag in ("ink", "WhiteboardCaptureSession"):
        for text, strokes in (inkml_recordings if root.tag == "ink" else _iam)(root, path):
            yield {"text": text, "points": word_of(filter(len, strokes)).tolist()}
    elif is_named:
        raise InputError(f"{path}: holds <{root.tag}>, and no ink. Give {_READS}.")


def _iam(root: Element, path: Path) -> Iterator[Recording]:
    """Read IAM-OnDB's lines. A form is cut into lines where the pen goes furthest back to the left."""
    try:
        pairs = [[(float(point.attrib["x"]), float(point.attrib["y"])) for point in one] for one in root.iter("Stroke")]
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{path}: has a Point without the numbers x and y ({error}). Mend it, or remove the file."
        ) from error
    strokes = [np.array(stroke) for stroke in pairs if stroke]
    texts = [html.unescape(line.get("text", "")) for line in root.iter("TextLine")] or _line_text(path)
    moves = np.diff([stroke[0, 0] for stroke in strokes])
    edges = [0, *np.sort(np.argsort(moves)[: len(texts) - 1]) + 1, len(strokes)]
    for text, first, end in zip(texts, edges, edges[1:], strict=False):
        yield text, strokes[first:end]


def _line_text(path: Path) -> list[str]:
    """Find a line's text. That of a01-000u-03.xml is the third line after CSR: in a01-000u.txt."""
    form, _, number = path.stem.rpartition("-")
    beside = path.with_name(f"{form}.txt")
    mirrored = Path(*(re.sub("^lineStrokes", "ascii", part) for part in beside.parts))
    found = next((file for file in (beside, mirrored) if file.is_file()), None)
    lines = (
        [line for line in read_text(found, _MAX_BYTES).partition("CSR:")[2].split("\n") if line.strip()]
        if found
        else []
    )
    if not number.isdecimal() or not 0 < int(number) <= len(lines):
        raise InputError(
            f"{path}: has no text, nor has {beside.name} one for it after CSR:. Unpack IAM-OnDB's ascii folder beside "
            "lineStrokes, or remove this file."
        )
    return [lines[int(number) - 1]]
