"""Ink in XML: InkML (W3C Recommendation, 2011), and the line strokes and whole forms of IAM-OnDB."""

import html
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import read_text
from lightning_tasks.datamodules.handwriting.strokes import word_of

SUFFIXES = (".inkml", ".xml")
_MAX_BYTES = 50_000_000
_READS = "InkML, or a stroke file of IAM-OnDB"
_MAX_DEPTH = 50
_TEXT_TYPES = ("transcription", "truth", "label")
_SYMBOLS = {r"\sqrt": "√", r"\lt": "<", r"\gt": ">"}  # those of CROHME that matplotlib lacks
_INK = ("trace", "traceGroup", "traceView")
_DEFAULTS = ("DefaultContext", "DefaultTraceFormat", "DefaultInkSource")
_NUMBER = r"#[0-9A-Fa-f]+|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# The order of the difference, the sign, and the number or symbol. The last group takes what is no value.
_VALUE = re.compile(rf"""(?:([!'"])\s*)?(?:([-+])\s*)?({_NUMBER}|[TF*?])|(\S)""")
Recording = tuple[str, list[np.ndarray]]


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


def inkml_recordings(root: Element, path: Path) -> Iterator[Recording]:
    """Return each text with its strokes, as (N, 2) arrays of x and y. The elements' tags must be without namespaces."""
    document = _Document(root, path)
    if not (groups := _groups(root, path)):
        raise InputError(f'{path}: does not say what was written. Add <annotation type="truth">the text</annotation>.')
    unused = {trace for trace in root.iter("trace") if trace.get("type") != "penUp"}
    for text, group in groups:
        traces = [trace for trace in dict.fromkeys(document.traces_of(group)) if trace in unused]
        unused.difference_update(traces)
        yield text, [document.stroke(trace) for trace in traces]


class _Document:
    """Follows the references between the elements of one file."""

    def __init__(self, root: Element, path: Path) -> None:
        self._path = path
        self._by_id = {
            (element.tag in _INK, value): element
            for element in sorted(root.iter(), key=lambda element: element.tag == "trace")  # CROHME repeats ids
            for key, value in element.items()
            if key.rpartition("}")[2] == "id"
        }
        self._formats: dict[Element, Element | None] = {}  # of each trace and context; None is X and Y
        # Many programs define one format and never refer to it.
        defined = list(root.iter("traceFormat"))
        self._assign_formats(root, defined[0] if len(defined) == 1 else None, 0)

    def traces_of(self, element: Element, depth: int = 0) -> Iterator[Element]:
        """Return the traces within an element, and those that it is a view of."""
        _refuse_too_deep(depth, self._path)
        if element.tag == "trace":
            yield element
        if reference := element.get("traceDataRef"):
            if {"from", "to"} & {*element.keys()}:
                raise InputError(f"{self._path}: the view of {reference!r} is of a part of it. Give whole traces.")
            viewed = self._referred(reference, is_ink=True)
            if any(inner.get("traceDataRef") for inner in viewed.iter()):
                raise InputError(f"{self._path}: {reference!r} is a view itself. Refer to its traces.")
            yield from viewed.iter("trace")
        for child in element:
            if child.tag in _INK:
                yield from self.traces_of(child, depth + 1)

    def stroke(self, trace: Element) -> np.ndarray:
        axes, signs = [0, 1], [1, 1]
        if (trace_format := self._formats[trace]) is not None:
            channels = trace_format.findall("channel")
            names = [channel.get("name", "").upper() for channel in channels]
            if not {"X", "Y"} <= {*names}:
                raise InputError(f"{self._path}: its traceFormat has no channels X and Y. Export it with them.")
            axes = [names.index(name) for name in "XY"]
            signs = [-1 if channels[axis].get("orientation") == "-ve" else 1 for axis in axes]
        return _points(trace.text or "", axes, self._path) * signs

    def _assign_formats(self, parent: Element, current: Element | None, depth: int) -> None:
        """Give each trace its format. A ``contextRef`` holds within its element, and a context for later traces."""
        _refuse_too_deep(depth, self._path)
        for element in parent:
            if element.tag == "context" and parent.tag != "definitions":
                current = self._formats[element] = self._format_of(element, current)
            elif element.tag == "traceFormat" and parent.tag != "definitions":
                current = element
            elif element.tag in (*_INK, "definitions"):
                self._formats[element] = self._format_of(element, current)
                self._assign_formats(element, self._formats[element], depth + 1)

    def _format_of(self, element: Element, inherited: Element | None, depth: int = 0) -> Element | None:
        """Return an element's own format, or else its ink source's, or else that of the context that it names."""
        _refuse_too_deep(depth, self._path)
        if element.tag == "traceFormat":
            return element
        if element in self._formats:
            return self._formats[element]
        for tag in ("traceFormat", "inkSource", "context"):
            source, reference = element.find(tag), element.get(f"{tag}Ref")
            if source is None and reference:
                if reference.removeprefix("#") in _DEFAULTS:
                    return None
                source = self._referred(reference, is_ink=False)
            if source is not None:
                return self._format_of(source, inherited, depth + 1)
        return inherited

    def _referred(self, reference: str, is_ink: bool) -> Element:
        if (element := self._by_id.get((is_ink, reference.removeprefix("#")))) is None:
            raise InputError(f"{self._path}: refers to {reference!r}, which it lacks. Mend it, or remove the file.")
        return element


def _refuse_too_deep(depth: int, path: Path) -> None:
    if depth > _MAX_DEPTH:
        raise InputError(
            f"{path}: nests groups or references deeper than the limit of {_MAX_DEPTH}. "
            "Check that this is the right file."
        )


def _groups(element: Element, path: Path, depth: int = 0) -> list[tuple[str, Element]]:
    """Return the innermost elements that have a text, but a word rather than the single characters that spell it.

    A text that its parts do not spell is a title, such as CROHME's "Segmentation", or markup, such as a formula's.
    """
    _refuse_too_deep(depth, path)
    inner = [group for child in element if child.tag in _INK for group in _groups(child, path, depth + 1)]
    notes = (note.text or "" for note in element.iterfind("annotation") if note.get("type", "").lower() in _TEXT_TYPES)
    text = re.sub(r"^\$+([^$]+)\$+$", r"\1", next(notes, "").strip()).strip()
    text = _symbol(text) if re.fullmatch(r"\\([A-Za-z]+|[{}])", text) else text
    parts = [unicodedata.normalize("NFC", label) for label, _ in inner]
    is_spelt = all(len(part) == 1 for part in parts) and _letters("".join(parts)) == _letters(text)
    return [(text, element)] if text and (is_spelt or not inner) else inner


def _symbol(command: str) -> str:
    """Return the character for a LaTeX command. One that has none, such as that of the sine, is written as its name."""
    from matplotlib.mathtext import get_unicode_index

    try:
        return _SYMBOLS.get(command) or chr(get_unicode_index(command))
    except ValueError:
        return command[1:]


def _letters(text: str) -> list[str]:
    return sorted("".join(unicodedata.normalize("NFC", text).casefold().split()))


def _points(text: str, axes: list[int], path: Path) -> np.ndarray:
    """Parse a trace. After ' a channel's values are differences, after " second differences, and after ! plain.

    A * leaves the position, the velocity or the acceleration as it was, whichever the channel gives.
    """
    points = [_VALUE.findall(point) for point in text.split(",") if point.strip()]
    trace = f"{path}: the trace {text.strip()[:30]!r}"
    if stray := next((value[3] for values in points for value in values if value[3]), None):
        raise InputError(f"{trace} has {stray!r} among its numbers. Mend it.")
    stroke = np.zeros((len(points), 2))
    for column, axis in enumerate(axes):
        order, position, velocity, acceleration = "!", 0.0, 0.0, 0.0
        for row, values in enumerate(points):
            own_order, sign, number, _ = values[axis] if axis < len(values) else ("", "", "?", "")
            if number in ("T", "F", "?") or (number == "*" and not row):
                raise InputError(f"{trace} lacks X or Y in point {row + 1:,}. Mend it.")
            order = own_order or order
            if number == "*":
                value = {"!": position, "'": velocity, '"': acceleration}[order]
            else:
                value = float.fromhex(sign + number[1:200]) if number[0] == "#" else float(sign + number)
            step = {"!": value - position, "'": value, '"': velocity + value}[order]
            position, velocity, acceleration = position + step, step, step - velocity
            stroke[row, column] = position
    return stroke
