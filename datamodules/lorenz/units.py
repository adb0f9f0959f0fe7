"""Units of measure, as the CF conventions and the headers of tables spell them."""

import re
from functools import cache
from typing import Any

_IN_BRACKETS = re.compile(r"\s*[(\[](.*)[)\]]\s*$")
_BARE_EXPONENT = re.compile(r"(?<=[a-zA-Z])(-?\d+)\b")  # as in "m s-1", which Pint would read as a subtraction
_DEGREES = re.compile(r"\bdeg(?:rees?)?[ _]?(C|F|K)(?:elsius|ahrenheit|elvin)?\b", re.IGNORECASE)
_ALIASES = ("degree_Celsius = Celsius", "degree_Fahrenheit = Fahrenheit", "kelvin = Kelvin")


def split_unit(heading: str) -> tuple[str, str]:
    """Split a heading such as ``t2m (degC)`` into its name and its unit, which is empty if it gives none."""
    found = _IN_BRACKETS.search(heading)
    return (heading[: found.start()], found[1].strip()) if found else (heading, "")


def listed_unit(cell: str) -> str:
    """Return the unit in a cell of a row of units, where it may stand in brackets."""
    name, unit = split_unit(cell)
    return cell if name else unit


def conversion(given: str, wanted: str) -> tuple[float, float] | None:
    """Return the factor and the offset that turn values in one unit into the other.

    Returns:
        None if they measure different things, or if their spellings differ and one is not a known unit.
    """
    if given == wanted:
        return 1.0, 0.0
    registry = _registry()
    try:
        zero, one = (registry.Quantity(value, _spelled(given)).m_as(_spelled(wanted)) for value in (0.0, 1.0))
    except Exception:  # Pint's parser passes on whatever error a text happens to cause in it
        return None
    return float(f"{one - zero:.12g}"), zero


def are_same(first: str, second: str) -> bool:
    """Return whether two spellings mean one unit, as ``K`` and ``kelvin`` do."""
    return conversion(first, second) == (1, 0)


def _spelled(unit: str) -> str:
    return _BARE_EXPONENT.sub(r"**\1", _DEGREES.sub(lambda found: f"deg{found[1].upper()}", unit))


@cache
def _registry() -> Any:
    import pint

    registry: Any = pint.UnitRegistry()
    for alias in _ALIASES:
        registry.define(f"@alias {alias}")
    return registry
