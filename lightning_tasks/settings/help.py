"""What ``--help`` says about a config's settings: the common ones on one screen, or all of a section."""

import inspect
import re
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

from lightning_tasks.core.config import COMMON, Config, describe_type
from lightning_tasks.core.errors import InputError, suggest
from lightning_tasks.settings.classes import BASE_CLASSES, NEEDING_A_CLASS, NamedClass, config_behind, in_users_script
from lightning_tasks.settings.options import NULL, SECTIONS, Option
from lightning_tasks.settings.section import signature_parser
from lightning_tasks.settings.settings import class_and_options

Row = tuple[str, str]  # an option, and what it does
Described = tuple[Any, Any, str]  # a setting's type, default and help
_MOST_OF_A_USERS_CLASS = 8
_LONGEST_VALUE = 40
_LIMIT_WORDS = {"above": "above", "at_least": "at least", "at_most": "at most"}


def table(rows: Sequence[Row]) -> str:
    """Lay out options and their help in two columns that fit the terminal."""
    indent = max(len(option) for option, _ in rows) + 4
    width = max(shutil.get_terminal_size((120, 24)).columns, indent + 40)
    return "\n".join(
        textwrap.fill(about, width, initial_indent=f"  {option}".ljust(indent), subsequent_indent=" " * indent)
        or f"  {option}"
        for option, about in rows
    )


def common_settings(options: Sequence[Option]) -> list[Row]:
    """Return the settings that people change, with the values that these options give them. The data's come first."""
    rows, classes = [], _classes(options)
    for section in sorted(classes, key=lambda name: name != "data"):
        named = classes[section]
        if declared := config_behind(named):
            for name in sorted(declared.with_role(COMMON), key=lambda name: name != "path"):
                summary = re.split(r"(?<=\.) (?=[A-Z`])", declared.help(name).replace("``", ""))[0]
                value = _value(options, f"{section}.{name}", declared.model_fields[name].default)
                rows.append((f"--{section}.{name}", summary if value in (NULL, "-1") else f"{summary} [{value}]"))
        elif section in NEEDING_A_CLASS:
            for name, (_, default, about) in list(_settings_by_signature(section, named.cls).items())[
                :_MOST_OF_A_USERS_CLASS
            ]:
                rows.append(
                    (f"--{section}.{name}", f"{about} [{_value(options, f'{section}.{name}', default)}]".strip())
                )
    return rows


def help_on(topic: str, options: Sequence[Option]) -> str:
    """Describe every setting of a section, or with ``all`` of every section."""
    if topic != "all" and topic not in SECTIONS:
        raise InputError(f"--help {topic}: there is no such section. {suggest(topic, ['all', *SECTIONS])}")
    classes = {name: named for name, named in BASE_CLASSES.items() if name not in NEEDING_A_CLASS} | _classes(options)
    if topic != "all" and topic not in classes:
        raise InputError(f"--help {topic}: no {topic} class is named. Add a config, as in --config go.yaml.")
    names = sorted(classes, key=lambda name: (name == "trainer", SECTIONS.index(name))) if topic == "all" else [topic]
    return "\n\n".join(_section_help(name, classes[name], options) for name in names)


def _section_help(section: str, named: NamedClass, options: Sequence[Option]) -> str:
    width, lines = min(shutil.get_terminal_size().columns, 120), [f"{section} ({named.name}):"]
    declared = None if section == "trainer" else config_behind(named)  # the Trainer's help is Lightning's own
    settings = {} if declared is not None and named.declared_config else _settings_by_signature(section, named.cls)
    for name, (annotation, default, about) in (settings | (_declared_settings(declared) if declared else {})).items():
        takes = "any value" if annotation is inspect.Parameter.empty else describe_type(annotation)
        limits = declared.limits(name) if declared and name in declared.model_fields else {}
        takes += "".join(f", {_LIMIT_WORDS[kind]} {limit:,}" for kind, limit in limits.items())
        heading = f"  --{section}.{name}: {takes}. Now: {_value(options, f'{section}.{name}', default)}"
        lines += textwrap.wrap(heading, width, subsequent_indent=" " * 4)
        lines += textwrap.wrap(about.replace("``", ""), width, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def _declared_settings(declared: type[Config]) -> dict[str, Described]:
    fields = {name: declared.model_fields[name] for name in declared.names()}
    return {
        name: (field.annotation, inspect.Parameter.empty if field.is_required() else field.default, declared.help(name))
        for name, field in fields.items()
    }


def _settings_by_signature(section: str, cls: Any) -> dict[str, Described]:
    from docstring_parser import parse

    documented = [*parse(cls.__doc__).params, *parse(cls.__init__.__doc__).params]
    about = {parameter.arg_name: " ".join((parameter.description or "").split()) for parameter in documented}
    parameters, inherited = (
        inspect.signature(cls).parameters,
        inspect.Parameter("_", inspect.Parameter.KEYWORD_ONLY, default=None),
    )
    names = [key.partition(".")[2] for key in signature_parser(section, cls)[1]]
    found = {name: parameters.get(name, inherited) for name in names}
    return {name: (parameter.annotation, parameter.default, about.get(name, "")) for name, parameter in found.items()}


def _classes(options: Sequence[Option]) -> dict[str, NamedClass]:
    """Return the class of each section that is switched on. Its settings are not checked, so help always answers."""
    options = in_users_script(options)
    found = {name: class_and_options(name, options)[0] for name in SECTIONS}
    return {
        name: named
        for name, named in found.items()
        if named is not None and (name not in NEEDING_A_CLASS or named != BASE_CLASSES[name])
    }


def _value(options: Sequence[Option], key: str, default: object) -> str:
    given = [option for option in options if option.key == key]
    if not given and default is inspect.Parameter.empty:
        return "required"
    shown = (
        given[-1].text if given else Option(key, list(default) if isinstance(default, tuple) else default, None, 0).text
    )
    return shown if len(shown) <= _LONGEST_VALUE else "see --print_config"
