"""The one parser of every command's flags: argparse, with our one-line errors and settings among the flags."""

import argparse
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import NoneType
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from lightning_tasks.core.config import Config, alternatives
from lightning_tasks.core.errors import InputError, SettingError, suggest
from lightning_tasks.core.files import absolute, read_text
from lightning_tasks.settings.config_file import parse_yaml
from lightning_tasks.settings.options import PLAIN_KEYS, SECTIONS

AnyConfig = TypeVar("AnyConfig", bound=Config)


class HelpShown(Exception):
    """The command was only asked for its help."""


def whole_number(text: str) -> int:
    """Read a whole number, which may be written as ``1e6``."""
    if not (math.isfinite(value := float(text)) and value.is_integer()):
        raise ValueError(text)
    return int(text) if text.strip().lstrip("-").isdigit() else int(value)


def path(text: str) -> str:
    """Read a path. An empty one, as an unset shell variable gives, is refused."""
    if not text.strip():
        raise argparse.ArgumentTypeError("is empty. Give a path, or leave it out")
    return text


def _typed_value(text: str) -> Any:
    """Read a number, true, false or a list as YAML does. Other text stays text, for the Config to judge."""
    with suppress(InputError):
        if isinstance(value := parse_yaml(text, "", text_levels=-1), int | float | list):
            return value
    return text


def _placeholder(kinds: tuple[Any, ...]) -> str:
    first = {int: "N", float: "X", Path: "PATH", bool: "{true,false}"}.get(kinds[0])
    if words := [str(word) for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]:
        return "{" + ",".join([first, *words] if first else words) + "}"
    return first or "TEXT"


@contextmanager
def naming_flags() -> Iterator[None]:
    """Where a function's arguments are the command's flags, report a wrong one under the name that was typed."""
    try:
        yield
    except SettingError as error:
        raise InputError(f"--{error.key.replace('_', '-')}: {error.problem}") from error


class Flags(argparse.ArgumentParser):
    """Each flag takes one dash, as in KataGo's scripts, or two. With ``own_help``, --help is a switch like others."""

    def __init__(
        self, command: str, description: str | None, epilog: str | None = None, own_help: bool = False
    ) -> None:
        super().__init__(
            f"lightning-tasks {command}", description=description, epilog=epilog, allow_abbrev=False, add_help=False
        )
        self.refused: dict[str, str] = {}  # why each of these is no flag here
        self._named: dict[str, argparse.Action] = {}
        self.flag("help", bool, "Print this help.", short="h", action="store_true" if own_help else "help")

    def flag(self, name: str, kind: Any, help: str, default: Any = None, short: str = "", **settings: Any) -> None:
        """Add a flag whose value ``kind`` reads; ``bool`` makes a switch."""
        if kind is bool:
            settings = {"action": "store_true"} | settings
        else:
            help += "" if default is None else f" (default: {default})"
            metavar = None if "choices" in settings else {whole_number: "N", float: "X", path: "PATH"}.get(kind, "TEXT")
            settings = {"type": kind, "default": default, "metavar": metavar} | settings
        action = self.add_argument(*([f"-{short}"] if short else []), f"--{name}", help=help, **settings)
        self._named |= dict.fromkeys(filter(None, (short, name.replace("_", "-"))), action)

    def declare(self, config_class: type[Config], *names: str) -> None:
        """Add a flag for each of these settings, or for all. One that is on by default is switched off by --no-NAME."""
        for name in names or config_class.names():
            field, flag = config_class.model_fields[name], name.replace("_", "-")
            about = config_class.help(name).replace("``", "").replace("%", "%%")
            if field.annotation is bool and field.default:
                self.flag(f"no-{flag}", bool, f"Switch off: {about}", dest=name, action="store_const", const=False)
            elif field.annotation is bool:
                self.flag(flag, bool, about, dest=name, action="store_const", const=True)
            else:
                about += "" if field.is_required() or field.default is None else f" (default: {field.default})"
                kinds = alternatives(field.annotation)
                read = path if Path in kinds else str if set(kinds) <= {str, NoneType} else _typed_value
                self.flag(flag, read, about, dest=name, metavar=_placeholder(kinds))

    def config(self, config_class: type[AnyConfig], given: argparse.Namespace, **values: Any) -> AnyConfig:
        """Return the config that the declared flags give, on top of ``values``. An error names the flag."""
        typed = {name: value for name in config_class.names() if (value := vars(given).get(name)) is not None}
        with naming_flags():
            return config_class(**values | typed)

    def flags_for_weights(self, sources: str, has_averages: bool = True) -> None:
        """Add ``--from`` and ``--config``. Both give ``source``, as a config is known by its extension."""
        self.flag("from", path, sources, dest="source")
        self.flag("config", path, "A config whose run to use, in place of --from.", dest="source")
        if has_averages:
            self.flag(
                "weights",
                str,
                "The weights to take. auto is those that the run validated.",
                "auto",
                choices=["auto", "live", "averaged"],
            )

    def flag_for_device(self) -> None:
        self.flag(
            "device",
            str,
            "Run on cpu, cuda, cuda:N or mps. auto takes a GPU unless the job is too small to gain.",
            "auto",
            metavar="DEVICE",
        )

    def flags_for_text(self, what: str) -> None:
        """Add the words and the flag ``--file`` that ``read_with_text`` reads."""
        self.add_argument("text", nargs="*", help=f"{what} After --, it may begin with a dash.")
        self.flag("file", path, "Read the text from this file instead.")

    def read_with_text(
        self, args: Sequence[str], settings: list[tuple[str, str]], example: str, max_bytes: int, other: str = ""
    ) -> tuple[argparse.Namespace, str]:
        """Parse the flags, and return the text that was typed or is in ``--file``.

        The flag ``other`` may replace it.
        """
        split = args.index("--") if "--" in args else len(args)
        given = self.read(args[:split], settings)
        words = [*vars(given).pop("text"), *args[split + 1 :]]
        if bool(words) + (given.file is not None) + (vars(given).get(other) is not None) != 1:
            also = f", or --{other.replace('_', '-')} PATH" if other else ""
            raise InputError(
                f"{self.prog.partition(' ')[2]}: give either a text, as in {example}, or --file PATH{also}."
            )
        return given, " ".join(words) if given.file is None else read_text(absolute(given.file), max_bytes)

    def read(self, args: Sequence[str], settings: list[tuple[str, str]] | None = None) -> argparse.Namespace:
        """Parse the flags. If a list is given, ``--section.key VALUE`` options are accepted and put into it."""
        words, remaining, keys = [], list(args), () if settings is None else (*SECTIONS, *PLAIN_KEYS)
        while remaining:
            option, has_value, value = (word := remaining.pop(0)).partition("=")
            name = option.lstrip("-")
            if name == option or not name[:1].isalpha():
                words.append(word)
                continue
            action = self._named.get(name.replace("_", "-"))
            if action is None and name.partition(".")[0] not in keys:
                raise InputError(f"{option}: {self.refused.get(name) or self._unknown(name, keys)}")
            if action is not None and action.nargs == 0:
                if has_value:
                    raise InputError(f"{option}: takes no value. Give it alone, or leave it out.")
                words.append(action.option_strings[-1])
                continue
            if not has_value and (not remaining or remaining[0].startswith("--")):
                raise InputError(f"{option}: needs a value. Write {option} VALUE.")
            value = value if has_value else remaining.pop(0)
            if action is not None:
                words.append(f"{action.option_strings[-1]}={value}")
            elif settings is not None:
                settings.append((name, value))
        return self.parse_intermixed_args(words)

    def _unknown(self, name: str, keys: Sequence[str]) -> str:
        known = [*(action.option_strings[-1] for action in self._named.values()), *keys]
        nearest = suggest(name.partition(".")[0], known)
        return f"unknown option. {nearest if nearest.endswith('?') else f'See `{self.prog} --help`.'}"

    def error(self, message: str) -> NoReturn:
        problem = message.removeprefix("argument ").replace("_number", " number")
        raise InputError(f"{problem}. See `{self.prog} --help`.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown
