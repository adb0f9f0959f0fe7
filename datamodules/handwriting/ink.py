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
from lightning_tasks.core.files import read_text
from lightning_tasks.datamodules.handwriting.strokes import word_of

SUFFIXES = (".inkml", ".xml")
_MAX_BYTES, _MAX_DEPTH = 50_000_000, 50
_TEXT_TYPES = ("transcription", "truth", "label")
_INK = ("trace", "traceGroup", "traceView")
_VALUE = re.compile(r"""([!'"]?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[TF*?])""")
Recording = tuple[str, list[np.ndarray]]


def ink_items(path: Path, is_named: bool = True) -> Iterator[dict[str, Any]]:
    """As those of a JSON bank. XML of another kind is an error only if the user has named the file."""
    try:
        root = ElementTree.fromstring(read_text(path, _MAX_BYTES).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path}: is no valid XML ({error}). Mend it, or export it again.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    if root.tag in ("ink", "WhiteboardCaptureSession"):
        for text, strokes in (_inkml if root.tag == "ink" else _iam)(root, path):
            yield {"text": text, "points": word_of(filter(len, strokes)).tolist()}
    elif is_named:
        raise InputError(f"{path}: holds <{root.tag}>, and no ink. Give InkML, or a stroke file of IAM-OnDB.")


def _inkml(root: Element, path: Path) -> Iterator[Recording]:
    channels = [channel.get("name", "").upper() for channel in root.iterfind(".//traceFormat/channel")] or ["X", "Y"]
    if not {"X", "Y"} <= {*channels}:
        raise InputError(f"{path}: its traceFormat has no channels X and Y. Export it with them.")
    axes = [channels.index(name) for name in "XY"]
    signs = [-1 if root.find(f".//channel[@name='{name}'][@orientation='-ve']") is not None else 1 for name in "XY"]
    by_id = {value: one for one in root.iter("trace") for key, value in one.items() if key.rpartition("}")[2] == "id"}
    if not (groups := _groups(root, path)):
        raise InputError(f'{path}: does not say what was written. Add <annotation type="truth">the text</annotation>.')
    unused = set(root.iter("trace"))
    for text, group in groups:
        strokes = []
        for element in group.iter():
            trace: Element | None = element
            if reference := element.get("traceDataRef"):
                trace = by_id.get(reference.removeprefix("#"))
                if trace is None or {"from", "to"} & {*element.keys()}:
                    raise InputError(f"{path}: the view of {reference!r} is not of one whole trace. Give whole traces.")
            if trace is not None and trace in unused and trace.get("type") != "penUp":
                unused.remove(trace)
                strokes.append(_trace(trace.text or "", axes, path) * signs)
        yield text, strokes


def _groups(element: Element, path: Path, depth: int = 0) -> list[tuple[str, Element]]:
    """The innermost elements that have a text, but a word rather than its single characters."""
    if depth > _MAX_DEPTH:
        raise InputError(
            f"{path}: nests groups deeper than the limit of {_MAX_DEPTH}. Check that this is the right file."
        )
    inner = [group for child in element if child.tag in _INK for group in _groups(child, path, depth + 1)]
    notes = (note.text or "" for note in element.iterfind("annotation") if note.get("type", "").lower() in _TEXT_TYPES)
    text = next(notes, "").strip()
    return [(text, element)] if text and all(len(own) == 1 for own, _ in inner) else inner


def _trace(text: str, axes: list[int], path: Path) -> np.ndarray:
    """After ' a channel's values are differences, after " differences of those, and after ! plain again."""
    points = [_VALUE.findall(point) for point in text.split(",") if point.strip()]
    stroke = np.zeros((len(points), 2))
    for column, axis in enumerate(axes):
        form, place, speed = "!", 0.0, 0.0
        for row, values in enumerate(points):
            if axis >= len(values) or values[axis][1] in "TF*?":
                raise InputError(f"{path}: the trace {text.strip()[:30]!r} lacks X or Y in point {row + 1:,}. Mend it.")
            form, value = values[axis][0] or form, float(values[axis][1])
            speed = {"!": value - place, "'": value, '"': speed + value}[form]
            stroke[row, column] = place = place + speed
    return stroke


def _iam(root: Element, path: Path) -> Iterator[Recording]:
    """A form does not say which strokes make a line, so it is cut where the pen goes furthest back to the left."""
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
    """That of a01-000u-03.xml is the third line after CSR: in a01-000u.txt, beside it or in the tree ascii."""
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
