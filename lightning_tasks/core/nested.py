"""Changing the texts within nested plain values."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

HOME = "${home}"  # stands for the user's home folder in what may be handed to others


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of dicts, lists and tuples with each text among their values changed.

    Other objects are not copied.
    """
    if type(value) is str:
        return change(value)
    if isinstance(value, dict):
        copy = value.copy()
        copy.update({key: with_texts(part, change) for key, part in value.items()})
        return copy
    if type(value) in (list, tuple):
        return type(value)(with_texts(part, change) for part in value)
    return value


def without_home(value: Any) -> Any:
    """Return a copy with ``${home}`` in place of the home folder, whose path has the user's name."""
    home = Path.home()
    pattern = re.compile(rf"(?<![\w/.~-]){re.escape(str(home))}(?![^/\\])")
    return value if home == home.parent else with_texts(value, lambda text: pattern.sub(HOME, text))


def with_home(value: Any, home: str) -> Any:
    """Return a copy with a home folder in place of ``${home}``."""
    return with_texts(value, lambda text: text.replace(HOME, home))
