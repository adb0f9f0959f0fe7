"""One section of a config, checked against its class's signature by jsonargparse, and the help for all of them."""

import inspect
import json
import os
import re
from argparse import ArgumentError
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from lightning_tasks.core.config import config_class_of
from lightning_tasks.core.errors import InputError, suggest
from lightning_tasks.core.files import absolute
from lightning_tasks.runtime.hooks import data_hooks, task_hooks
from lightning_tasks.settings.classes import (
    BASE_CLASSES,
    NEEDING_A_CLASS,
    find_class,
    import_remedy,
    in_users_script,
    our_class,
    search_working_folder,
)
from lightning_tasks.settings.config_file import parse_yaml
from lightning_tasks.settings.options import DICT_KWARGS, NULL, SECTION_ON, SECTIONS, Option, flatten

# Arguments that a run fills in.
_NOT_CONFIGURABLE: dict[str, set[str | int]] = {
    "checkpoint": {"dirpath", "time_limit"},
    "optimizer": {"params"},
    "lr_scheduler": {"optimizer"},
}
_WHOLE_FLOAT = re.compile(r"\d[\d_]*(\.\d*)?[eE]\+?\d{1,2}|([2-9]|[1-9][\d_]+)\.0*")  # but 1.0 can mean "all"
_NUMBER_OR_SWITCH = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]+)?|true|false")
_TYPE_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


def _new_parser() -> LightningArgumentParser:
    return LightningArgumentParser(exit_on_error=False, allow_abbrev=False, add_help=False)


def _add_section(parser: LightningArgumentParser, name: str, cls: type) -> list[str]:
    """Give a parser the options of a class, and return their keys."""
    skip: Any = {"spec"} if config_class_of(cls) else set()
    return parser.add_class_arguments(
        cls, name, fail_untyped=False, instantiate=False, skip=skip | _NOT_CONFIGURABLE.get(name, set())
    )


@lru_cache(maxsize=64)
def _parser_of(name: str, cls: type) -> tuple[LightningArgumentParser, list[str]]:
    """And the settings that it knows. Reading a class's signature and docstrings takes longer than the parsing."""
    parser = _new_parser()
    return parser, list(dict.fromkeys(".".join(key.split(".")[:2]) for key in _add_section(parser, name, cls)))


class Section:
    """``values`` has every argument of the class as a plain value, defaults included.

    Args:
        name: The section's key.
        cls: Its class.
        options: What was given for it, in order.
        for_other_class: Options given while the section had another class; those that do not fit are dropped.
    """

    def __init__(self, name: str, cls: type, options: Sequence[Option], for_other_class: Sequence[Option] = ()) -> None:
        self.name, self.cls, self.hooks = name, cls, task_hooks(cls) if name == "model" else data_hooks(cls)
        self._parser, known = _parser_of(name, cls)
        options, self.dict_kwargs = _without_dict_kwargs(cls, options, known)
        for option in options:
            if option.setting not in known:
                nearest = suggest(option.setting.partition(".")[2], [k.partition(".")[2] for k in known], listed=False)
                raise option.error(f"unknown key. {nearest.replace('mean ', f'mean {name}.')}", option.setting)
        self.options = [*(option for option in for_other_class if option.setting in known), *options]
        # Paths bypass the parser, which would read one that holds ": " as YAML.
        paths = {option.key.partition(".")[2]: _path(option) for option in self.options if self._is_path(option)}
        self.unset = [key for key in known if all(option.setting != key for option in self.options)]
        search_working_folder()
        try:
            self._parsed = self._parse([option for option in self.options if not self._is_path(option)])
        except ArgumentError as error:
            raise self._explained(str(error)) from error
        for key, path in paths.items():
            self._parsed[f"{name}.{key}"] = path
        # A user's mapping may have numbers as its keys, which JSON would turn into text.
        form, read = ("json", json.loads) if self.is_ours or name == "trainer" else ("yaml", yaml.safe_load)
        dumped = read(self._parser.dump(self._parsed, format=form, skip_unset=False, skip_validation=True)) or {}
        self.values: dict[str, Any] = dumped.get(name, {}) | paths

    def _parse(self, options: Sequence[Option]) -> Any:
        if self.name != "trainer" and not self.is_ours:
            with suppress(ArgumentError):  # an argument without a type must get the 2.0 that a file gives it
                arguments = [_argument(o, as_is=bool(o.file and "." in o.text)) for o in options]
                return self._with_numbers_before_text(self._parser.parse_args(arguments))
        return self._parser.parse_args([_argument(self._with_numbers_as_names(option)) for option in options])

    def _with_numbers_before_text(self, parsed: Any) -> Any:
        """For ``padding: str | int`` the parser takes the first type that fits, and any number fits as text."""
        for key, value in list(parsed.items()):
            if isinstance(value, str) and _NUMBER_OR_SWITCH.fullmatch(value):
                trial = parsed.clone()
                trial[key] = json.loads(value)
                with suppress(TypeError):
                    self._parser.validate(trial)
                    parsed = trial
        return parsed

    def _with_numbers_as_names(self, option: Option) -> Option:
        """For a list of names, such as the classes ``[0, 1]``."""
        parameter = inspect.signature(self.cls).parameters.get(option.key.partition(".")[2])
        if parameter is None or not re.search(r"(list|Sequence)\[str\]", str(parameter.annotation)):
            return option
        with suppress(yaml.YAMLError):
            if isinstance(names := yaml.load(option.text, yaml.BaseLoader), list):
                return replace(option, text=json.dumps(names))
        return option

    @property
    def is_ours(self) -> bool:
        return any(our_class(base.__name__) is base for base in self.cls.__mro__)

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, with any classes among them built."""
        return self._parser.instantiate(self._parsed).as_dict().get(self.name, {}) | self.dict_kwargs

    def error(self, key: str, problem: str) -> InputError:
        """An error about an argument, naming the file that set it."""
        key = f"{self.name}.{key}"
        option = self._last_option(key)
        return InputError(f"{key}: {problem}") if option is None else option.error(problem, key)

    def _last_option(self, key: str) -> Option | None:
        setting = ".".join(key.partition("[")[0].split(".")[:2])
        return next((option for option in reversed(self.options) if option.setting == setting), None)

    def _is_path(self, option: Option) -> bool:
        return option.key == "trainer.default_root_dir" or (
            self.is_ours and option.key.endswith(("path", ".init_from", ".language_model"))
        )

    def _explained(self, message: str) -> InputError:
        if missing := re.match(r"the following arguments are required: (.*)", message):
            return InputError(f"{missing[1]}: has no default. Give a value, as in --{missing[1].split(',')[0]} VALUE.")
        named = re.search(rf"\b{self.name}\.\w+", message)
        option = (self._last_option(named[0]) if named else None) or self.options[-1]
        if nested := re.search(r"Problem with given class_path '(.*)':\s+(.*(\n {6,}.*)?)", message):
            return option.error(f"{nested[1]}: {' '.join(nested[2].split())}. Correct its init_args.", option.setting)
        if unknown := re.search(
            r"(?:Expected a dot import path string:|No module named|has no attribute) (\S+)", message
        ):
            remedy = (
                import_remedy(message) if "__main__" in message else "Name a class of Lightning's, or module.Class."
            )
            return option.error(f"cannot import {unknown[1]}. {remedy}", option.setting)
        parameter = inspect.signature(self.cls).parameters.get(option.setting.partition(".")[2])
        if parameter is None or isinstance(parameter.annotation, str):
            return option.error(" ".join(message.split())[:300])
        if option.key.removesuffix("+") != option.setting:
            return option.error(f"got {option.text[:80]!r}, which does not fit {option.setting}. See `fit --help`.")
        return option.error(f"got {option.text[:80]!r}; give {' or '.join(_describe(parameter.annotation))}.")


def whole_number_text(text: str) -> str:
    """``1e6`` as ``1000000``, which fits a count as well as a float."""
    return str(int(float(text))) if _WHOLE_FLOAT.fullmatch(text) and float(text).is_integer() else text


def _argument(option: Option, as_is: bool = False) -> str:
    return f"--{option.key}={option.text if as_is else whole_number_text(option.text)}"


def _without_dict_kwargs(cls: type, options: Sequence[Option], known: list[str]) -> tuple[list[Option], dict[str, Any]]:
    """The options that can be checked, and the arguments that are passed on as they are, to ``**kwargs``."""
    takes_any = any(own.kind is own.VAR_KEYWORD for own in inspect.signature(cls).parameters.values())
    checked, passed = [], {}
    for option in options:
        section, *rest = option.key.split(".", 2)
        if rest[:1] != [DICT_KWARGS]:
            checked.append(option)
            continue
        value = parse_yaml(option.text, f"--{option.key}", text_levels=-1)
        if not isinstance(arguments := {rest[1]: value} if rest[1:] else value or {}, dict):
            raise option.error("give a mapping of arguments to their values.")
        for name, value in arguments.items():
            if takes_any and f"{section}.{name}" not in known:
                passed[name] = value
            else:
                checked += flatten({f"{section}.{name}": value}, option.file, option.layer)
    return checked, passed


def _path(option: Option) -> str | None:
    if not option.text.strip():
        raise option.error("is empty. Give a path, or leave it out.")
    try:
        path = None if option.text == NULL else absolute(option.text)
    except InputError as error:
        raise option.error(str(error)) from error
    # A model's name is a path only if it is a folder's, which a run must find again from any other.
    if path and option.key == "model.language_model" and not os.path.isfile(path / "config.json"):  # noqa: PTH113 - Path's raises on a long name
        return option.text
    return None if path is None else str(path)


def _describe(annotation: Any) -> list[str]:
    origin = get_origin(annotation) or annotation
    if origin in (Union, UnionType):
        return list(dict.fromkeys(word for part in get_args(annotation) for word in _describe(part)))
    if origin is Literal:
        return [str(value) for value in get_args(annotation)]
    if origin in _TYPE_WORDS or not isinstance(origin, type):
        return [_TYPE_WORDS.get(origin, str(annotation))]
    if issubclass(origin, Mapping):
        return ["a mapping"]
    return ["a list" if hasattr(origin, "__iter__") else f"the class_path of a {origin.__name__}"]


def settings_help(options: Sequence[Option]) -> str:
    """The model's and the data's settings are there once the options name their classes."""
    classes = {name: BASE_CLASSES[name] for name in SECTIONS if name not in NEEDING_A_CLASS}
    for option in in_users_script(options):
        names_class = option.key.removesuffix(".class_path") in NEEDING_A_CLASS
        if names_class and option.text not in (NULL, SECTION_ON):
            classes[option.section] = find_class(option)
    parser = _new_parser()
    parser.usage, parser.description = "", None
    for name in sorted(classes, key=lambda name: (name == "trainer", SECTIONS.index(name))):
        _add_section(parser, name, classes[name])
    text = parser.format_help().removeprefix("usage:").strip()
    return text if "model" in classes else f"{text}\n\nAdd --config go.yaml to see the model's and the data's settings."
