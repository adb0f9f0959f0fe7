"""A list of stages, checked, and the rule that can end one early. Imports no Lightning."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from lightning_tasks.callbacks.phases import Phase, read_phase, read_span
from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError

SECTIONS = ("data", "model")
_LR_KEYS = ("lr", "mode", "gamma", "every")
_SWITCHES = ("fresh_optimizer", "fresh_best", "from_best")
_KEYS = ("name", "start", "end", "epochs", *_LR_KEYS, *SECTIONS, *_SWITCHES, "stop")


@dataclass
class Scores:
    """What a stage has seen of its monitored value, with the sign that makes lower better."""

    best: float = math.inf
    best_in_block: float | None = None  # None until the block has been validated
    stale_blocks: int = 0

    def add(self, score: float) -> bool:
        """Whether it is a new best. NaN counts as the worst score there is."""
        score = math.inf if math.isnan(score) else score
        self.best_in_block = score if self.best_in_block is None else min(self.best_in_block, score)
        is_best = score < self.best
        if is_best:
            self.best, self.stale_blocks = score, 0
        return is_best


@dataclass(frozen=True)
class StopRule:
    """Looks at a logged value after each block of epochs. A block is stale if it does not reach the best so far."""

    monitor: str = "val/loss"
    mode: str = "min"
    block_epochs: int = 1
    stale_blocks: int | None = None
    worse_by_factor: float | None = None
    worse_from_epoch: int = 0

    def end_block(self, scores: Scores, epochs_done: int) -> str | None:
        """Return the reason to stop, if there is one."""
        in_block, scores.best_in_block = scores.best_in_block, None
        if in_block is None:
            return None
        scores.stale_blocks += in_block > scores.best or in_block == math.inf
        if self.stale_blocks is not None and scores.stale_blocks >= self.stale_blocks:
            return f"{self.monitor} has not improved for {scores.stale_blocks * self.block_epochs:,} epochs"
        if self.worse_by_factor is not None and epochs_done >= self.worse_from_epoch:
            factor = self.worse_by_factor if scores.best > 0 else 1 / self.worse_by_factor
            if in_block > factor * scores.best:
                return f"{self.monitor} is more than {self.worse_by_factor:g} times worse than its best"
        return None


@dataclass(frozen=True)
class Stage:
    """One stage. ``start`` and ``end`` are planned epochs, and ``data`` and ``model`` are all overrides in force."""

    name: str | None
    start: int
    end: int
    lr: Phase | None
    data: Mapping[str, Any]
    model: Mapping[str, Any]
    stop: StopRule
    fresh_optimizer: bool
    fresh_best: bool
    from_best: bool


def read_stages(stages: Sequence[Mapping[str, Any]]) -> list[Stage]:
    """Check and return stages that follow one another from epoch 0 without gap or overlap."""
    if isinstance(stages, str) or not isinstance(stages, Sequence) or not stages:
        raise SettingError("stages", "give a list, such as [{epochs: 2, lr: [0, 0.1]}, {epochs: 8, lr: [0.1, 0]}].")
    result: list[Stage] = []
    for index, stage in enumerate(stages):
        result.append(_read_stage(f"stages[{index}]", stage, result[-1] if result else None))
    if not result[0].lr and (later := next((stage for stage in result if stage.lr), None)):
        raise SettingError("stages[0].lr", f"is missing, and stages[{result.index(later)}] has one. Give it a rate.")
    return result


def _read_stage(key: str, stage: Any, previous: Stage | None) -> Stage:
    given = {name: value for name, value in checks.mapping(key, stage, _KEYS).items() if value is not None}
    start = previous.end if previous else 0
    if "epochs" in given:
        end = start + checks.count(f"{key}.epochs", given["epochs"])
        if given.setdefault("end", end) != end:
            raise SettingError(f"{key}.end", f"got {given['end']!r}, but epochs ends it at {end}. Give one of them.")
    if "end" not in given:
        raise SettingError(key, "has no length. Give it epochs, or an end.")
    end = checks.count(f"{key}.end", read_span(key, given, start)[1])

    lr = None
    if any(name in given for name in _LR_KEYS):
        lr = read_phase(key, {name: given[name] for name in (*_LR_KEYS, "end") if name in given}, "lr", start)
    elif previous and previous.lr:
        lr = Phase(start, end, previous.lr.at(start), previous.lr.at(start))
    data, model = (
        checks.mapping(f"{key}.{name}", given[name]) if name in given else getattr(previous, name, {})
        for name in SECTIONS
    )
    switches = {name: checks.flag(f"{key}.{name}", given.get(name, False)) for name in _SWITCHES}
    name = str(given["name"]) if "name" in given else None
    return Stage(name, start, end, lr, data, model, _read_rule(f"{key}.stop", given.get("stop", {})), **switches)


def _read_rule(key: str, given: Any) -> StopRule:
    rule = StopRule(**checks.mapping(key, given, [field.name for field in fields(StopRule)]))
    factor = rule.worse_by_factor
    return StopRule(
        str(rule.monitor),
        checks.choice(f"{key}.mode", rule.mode, ("min", "max")),
        checks.count(f"{key}.block_epochs", rule.block_epochs),
        checks.optional_count(f"{key}.stale_blocks", rule.stale_blocks),
        None if factor is None else checks.number(f"{key}.worse_by_factor", factor, at_least=1),
        checks.count(f"{key}.worse_from_epoch", rule.worse_from_epoch, at_least=0),
    )


def highest_lr(stages: Sequence[Stage]) -> float:
    """Return the stages' highest learning rate, or 0 if none of them has one."""
    return max((max(stage.lr.first, stage.lr.last) for stage in stages if stage.lr), default=0)
