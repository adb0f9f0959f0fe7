"""Checks for constructor arguments. Each returns the value in its plain form or raises a SettingError."""

import math
from collections.abc import Collection
from numbers import Real
from pathlib import Path
from typing import Any

from lightning_tasks.runtime.errors import SettingError, suggest
from lightning_tasks.runtime.files import PathLike, absolute


def number(
    key: str, value: Any, *, above: float | None = None, at_least: float | None = None, at_most: float | None = None
) -> float:
    """A finite number within the given bounds."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise SettingError(key, f"got {value!r}; give a finite number.")
    result = float(value)
    if above is not None and result <= above:
        raise SettingError(key, f"got {value!r}; give a number above {above:g}.")
    if at_least is not None and result < at_least:
        raise SettingError(key, f"got {value!r}; give {at_least:g} or more.")
    if at_most is not None and result > at_most:
        raise SettingError(key, f"got {value!r}; give {at_most:g} or less.")
    return result


def count(key: str, value: Any, *, at_least: int = 1, at_most: int | None = None) -> int:
    """A whole number within the given bounds; ``1e6`` is one."""
    if not number(key, value, at_least=at_least, at_most=at_most).is_integer():
        raise SettingError(key, f"got {value!r}; give a whole number.")
    return int(value)


def optional_count(key: str, value: Any) -> int | None:
    """A positive whole number, or None."""
    return None if value is None else count(key, value)


def choice(key: str, value: Any, choices: Collection[str]) -> str:
    """One of the given names."""
    if not isinstance(value, str) or value not in choices:
        raise SettingError(key, f"{value!r} is not supported. {suggest(value, choices)}")
    return value


def optional_positive(key: str, value: Any) -> float | None:
    """A finite number above zero, or None."""
    return None if value is None else number(key, value, above=0)


def optional_path(key: str, value: PathLike | None) -> Path | None:
    """An absolute path, or None. An empty one, as an unset shell variable gives, is not the working folder."""
    if value is not None and not str(value).strip():
        raise SettingError(key, "is empty. Give a path, or leave it out.")
    return None if value is None else absolute(value)
