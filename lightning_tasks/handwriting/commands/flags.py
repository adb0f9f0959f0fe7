"""``handwriting write`` and ``handwriting record``."""

import webbrowser

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import absolute, read_text
from lightning_tasks.handwriting.config import Paper, Style
from lightning_tasks.settings.flags import Flags, naming_flags, path, whole_number

_MAX_TEXT_BYTES = 1_000_000
_WORDS = 3500


def word_numbers(text: str) -> list[int]:
    return [whole_number(number) for number in text.replace(",", " ").split()]


def write(args: list[str]) -> None:
    epilog = "Lengths are in millimetres. With the original's file, --model.num_heads N says what the file does not."
    flags = Flags("handwriting write", "Write a text in a model's handwriting.", epilog)
    flags.flags_for_text("The text to write.")
    flags.flags_for_weights(
        "A run folder, a checkpoint or the original's .pt file. The default is handwriting.yaml's run."
    )
    flags.flag("out", path, "The .svg, .png or .pdf file to write.", "page.svg")
    flags.declare(Style)
    flags.declare(Paper)
    flags.flag("redo", word_numbers, "Write these words again and keep the rest, as in 3,7. 3,3 is a third attempt.")
    flags.flag("dpi", float, "The resolution of a PNG.", 200)
    flags.flag_for_device()
    settings: list[tuple[str, str]] = []
    given, text = flags.read_with_text(args, settings, '"the quick brown fox"', _MAX_TEXT_BYTES)
    style, paper = flags.config(Style, given), flags.config(Paper, given)

    from lightning_tasks.handwriting.commands.writing import write_file

    with naming_flags():
        write_file(text, given, style, paper, dict(settings))


def record(args: list[str]) -> None:
    flags = Flags("handwriting record", "Make a page that asks for words and saves them as a dataset for --data.path.")
    flags.flag("words", path, "A text file with the words to ask for. The default is made-up words.")
    flags.flag("count", whole_number, f"The number of made-up words. (default: {_WORDS})")
    flags.flag("out", path, "The web page to write. It needs no server, so it also works on a tablet.", "record.html")
    flags.flag("no-open", bool, "Only write the page, and do not open it.")
    given = flags.read(args)
    if given.words is not None and given.count is not None:
        raise InputError("--count: has no effect, as --words gives the words. Leave one of them out.")
    count = _WORDS if given.count is None else given.count

    from lightning_tasks.handwriting.recording import made_up_words, write_recording_page

    with naming_flags():
        words = made_up_words(count) if given.words is None else _words_in(given.words)
        page = write_recording_page(words, given.out)
    is_open = not given.no_open and webbrowser.open(page.as_uri())
    print(f"Wrote {page}, which asks for {len(words):,} words.{'' if is_open else ' Open it in a browser.'}")
    print("Save there, then: lightning-tasks fit --config handwriting-laptop.yaml --data.path handwriting.json")


def _words_in(file: str) -> list[str]:
    if (suffix := absolute(file).suffix.lower()) in (".json", ".jsonl", ".xml", ".inkml", ".svg", ".html"):
        raise InputError(f"{file}: is {suffix[1:].upper()}, whose markup would be asked for. Give plain words.")
    if not (words := read_text(absolute(file), _MAX_TEXT_BYTES, "a text file of words").split()):
        raise InputError(f"{file}: is empty. Give the words to ask for.")
    return words


SUBCOMMANDS = {
    "write": (write, "draw a text as SVG, PNG or PDF"),
    "record": (record, "open a page that records your handwriting, word by word"),
}
