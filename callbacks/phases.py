"""A value as a piecewise function of progress, and how often a schedule looks at it."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError

MODES = ("linear", "cos", "poly", "step")


@dataclass(frozen=True)
class Phase:
    """The value from ``start`` until just before ``end``."""

    start: float
    end: float
    first: float
    last: float
    mode: str = "linear"
    gamma: float = 1.0
    every: float = 1.0

    def at(self, position: float) -> float:
        """Return the value at a position. Past the end it stays where it got to."""
        elapsed, length = min(position, self.end) - self.start, self.end - self.start
        if self.mode == "step":
            drops = elapsed // self.every if elapsed < length else math.ceil(length / self.every) - 1
            return self.first * self.gamma**drops
        fraction = elapsed / length
        if self.first == self.last:
            return self.first
        if self.mode == "cos":
            return self.last + (self.first - self.last) * (1 + math.cos(math.pi * fraction)) / 2
        if self.mode == "poly":
            return self.first * (self.last / self.first) ** fraction
        return self.first + (self.last - self.first) * fraction


class Piecewise:
    """Phases that follow one another from 0 without gap or overlap.

    Args:
        key: The setting's name, for messages.
        phases: Mappings with ``start``, ``end``, ``mode`` and the value.
        value_key: The name under which each phase gives its value.
    """

    def __init__(self, key: str, phases: Sequence[Mapping[str, Any]], value_key: str) -> None:
        if isinstance(phases, str | Mapping) or not phases:
            raise SettingError(key, f"give a list of phases, such as [{{start: 0, end: 8, {value_key}: [0.1, 1]}}].")
        self.phases: list[Phase] = []
        for index, phase in enumerate(phases):
            previous_end = self.phases[-1].end if self.phases else 0.0
            self.phases.append(read_phase(f"{key}[{index}]", phase, value_key, previous_end))
        self._starts = [phase.start for phase in self.phases]

    def at(self, position: float) -> float:
        return self.phases[bisect_right(self._starts, position) - 1].at(position)


def read_span(key: str, phase: Mapping[str, Any], previous_end: float) -> tuple[float, float]:
    """Return the start and the end of a phase that follows one which ended at ``previous_end``."""
    if previous_end == math.inf:
        raise SettingError(key, "follows a phase that never ends. Give that one an end.")
    start = checks.number(f"{key}.start", phase.get("start", previous_end))
    if start != previous_end:
        problem = "leaves a gap" if start > previous_end else "overlaps what comes before"
        raise SettingError(f"{key}.start", f"{start:g} {problem}. Start it at {previous_end:g}.")
    return start, math.inf if phase.get("end") is None else checks.number(f"{key}.end", phase["end"], above=start)


def read_phase(key: str, phase: Any, value_key: str, previous_end: float) -> Phase:
    if not isinstance(phase, Mapping):
        raise SettingError(key, f"got {phase!r}; give a mapping with start, end and {value_key}.")
    mode = checks.choice(f"{key}.mode", phase.get("mode", "linear"), MODES)
    known = ("start", "end", value_key, "mode", *(("gamma", "every") if mode == "step" else ()))
    start, end = read_span(key, checks.mapping(key, phase, known), previous_end)

    value = phase.get(value_key)
    ends = value if isinstance(value, list | tuple) else [value, value]
    if len(ends) != 2:
        raise SettingError(f"{key}.{value_key}", f"got {value!r}; give one number, or two as [from, to].")
    first, last = (checks.number(f"{key}.{value_key}", number, at_least=0) for number in ends)
    if first != last and (end == math.inf or mode == "step"):
        raise SettingError(f"{key}.{value_key}", "an open-ended or step phase takes one number, not [from, to].")
    if mode == "poly" and first != last and 0 in (first, last):
        raise SettingError(f"{key}.{value_key}", "poly is geometric and cannot reach 0. Use a small positive number.")
    if mode != "step":
        return Phase(start, end, first, last, mode)
    gamma = checks.number(f"{key}.gamma", phase.get("gamma"), above=0, at_most=1)
    return Phase(start, end, first, last, mode, gamma, checks.number(f"{key}.every", phase.get("every"), above=0))


@dataclass(frozen=True)
class Refresh:
    """When a held value is computed anew: at the start of each epoch, and at every Nth batch within it."""

    every_n_batches: int
    until_samples: int | None = None

    def is_due(self, batch_index: int, samples: int) -> bool:
        within_epochs = self.until_samples is None or samples <= self.until_samples
        return batch_index == 0 or (within_epochs and batch_index % self.every_n_batches == 0)
