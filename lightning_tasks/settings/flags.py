"""argparse for the workloads' own commands, with our one-line errors."""

import argparse
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from lightning_tasks.core.errors import InputError, SettingError, suggest
from lightning_tasks.core.files import absolute, read_text
from lightning_tasks.settings.options import PLAIN_KEYS, SECTIONS


class HelpShown(Exception):
    """The command was only asked for its help."""


def whole_number(text: str) -> int:
    """Also as ``1e6``."""
    if not (math.isfinite(value := float(text)) and value.is_integer()):
        raise ValueError(text)
    return int(text) if text.strip().lstrip("-").isdigit() else int(value)


def path(text: str) -> str:
    """An empty one, as an unset shell variable gives, is not the working folder."""
    if not text.strip():
        raise ValueError(text)
    return text


@contextmanager
def naming_flags() -> Iterator[None]:
    """Where a function's arguments are the command's flags, report a wrong one under the name that was typed."""
    try:
        yield
    except SettingError as error:
        raise InputError(f"--{error.key.replace('_', '-')}: {error.problem}") from error


class Flags(argparse.ArgumentParser):
    """Each flag takes one dash, as in KataGo's scripts, or two."""

    def __init__(self, command: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            f"lightning-tasks {command}", description=description, epilog=epilog, allow_abbrev=False, add_help=False
        )
        self._names = ["help"]
        self.add_argument("-h", "--help", action="help", help="print this")

    def flag(self, name: str, kind: Any, help: str, default: Any = None, **settings: Any) -> None:
        """Add a flag whose value ``kind`` reads; ``bool`` makes a switch."""
        self._names.append(name)
        if kind is bool:
            self.add_argument(f"--{name}", action="store_true", help=help)
        else:
            help += "" if default is None else f" (default: {default})"
            metavar = None if "choices" in settings else {whole_number: "N", float: "X", path: "PATH"}.get(kind, "TEXT")
            self.add_argument(f"--{name}", type=kind, default=default, help=help, metavar=metavar, **settings)

    def flags_for_weights(self, sources: str, has_averages: bool = True) -> None:
        """``--from`` and ``--config`` both give ``source``, as the ending of a config tells it apart."""
        self.flag("from", path, sources, dest="source")
        self.flag("config", path, "in its place, a config whose run is found as `validate` finds it", dest="source")
        if has_averages:
            self.flag(
                "weights", str, "auto: those that the run validated", "auto", choices=["auto", "live", "averaged"]
            )

    def flags_for_text(self, what: str) -> None:
        """For ``read_with_text``."""
        self.add_argument("text", nargs="*", help=f"{what}; after --, it may begin with a dash")
        self.flag("file", path, "a text file in its place")

    def read_with_text(
        self, args: Sequence[str], settings: list[tuple[str, str]], example: str, max_bytes: int
    ) -> tuple[argparse.Namespace, str]:
        """As ``read``, and the text that was typed or is in ``--file``."""
        split = args.index("--") if "--" in args else len(args)
        given = self.read(args[:split], settings)
        words = [*vars(given).pop("text"), *args[split + 1 :]]
        if bool(words) == (given.file is not None):
            raise InputError(f"{self.prog.partition(' ')[2]}: give either a text, as in {example}, or --file PATH.")
        return given, " ".join(words) if given.file is None else read_text(absolute(given.file), max_bytes)

    def read(self, args: Sequence[str], settings: list[tuple[str, str]] | None = None) -> argparse.Namespace:
        """Parse the flags. If a list is given, ``--section.key VALUE`` options are accepted and put into it."""
        words, remaining = [], list(args)
        while remaining:
            word = remaining.pop(0)
            name, has_value, value = word.lstrip("-").partition("=")
            if not word.startswith("-") or not name[:1].isalpha() or word == "-h":
                words.append(word)
            elif name.replace("_", "-") in self._names:
                words.append(f"--{name.replace('_', '-')}{has_value}{value}")
            elif settings is not None and name.partition(".")[0] in (*SECTIONS, *PLAIN_KEYS):
                if not has_value and not remaining:
                    raise InputError(f"{word}: needs a value. Write {word} VALUE.")
                settings.append((name, value if has_value else remaining.pop(0)))
            else:
                nearest = suggest(name, self._names, listed=False)
                hint = nearest.replace("mean ", "mean --") if nearest.endswith("?") else f"See `{self.prog} --help`."
                raise InputError(f"{word.partition('=')[0]}: unknown option. {hint}")
        return self.parse_intermixed_args(words)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.replace('_number', ' number')}. See `{self.prog} --help`.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown
