"""What the self-play loop has done so far, and its figure."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import atomic_write, read_text, reporting_write_errors, write_text
from lightning_tasks.go.engine.match import Result
from lightning_tasks.storage.migrations import upgrade_loop

RECIPE = "go-loop.yaml"
_MAX_BYTES = 100_000_000


@dataclass
class LoopRecord:
    """Saved as loop.json after each stage, so that a killed loop redoes one stage at most.

    ``networks`` has an entry for each one that was gated: name, seconds, accepted, elo, and the games' counts.
    """

    board_size: int
    format_version: int = 2
    generation: int = 1
    stage: str = "selfplay"
    shuffles: list[str] = field(default_factory=list)  # the loop's own; the last is this generation's
    last_epoch: int = 1  # the one that this generation trains
    settings: dict[str, str] = field(default_factory=dict)  # on top of the recipe
    seconds: float = 0.0
    networks: list[dict[str, Any]] = field(default_factory=list)
    final_match: dict[str, Any] | None = None
    recipe: str = RECIPE
    flags: dict[str, Any] = field(default_factory=dict)  # defaults that this folder has in place of the command's
    start: str | None = None  # the network that the loop began with
    rules: str | None = None
    komi: float | None = None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.is_file():
            return None
        try:
            return cls(**upgrade_loop(json.loads(read_text(path, _MAX_BYTES))))
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: is not the record of a loop of this release. Choose another folder.") from error

    def write(self, path: Path) -> None:
        with reporting_write_errors(path):
            write_text(path, json.dumps(asdict(self), indent=1) + "\n")

    @property
    def accepted(self) -> list[dict[str, Any]]:
        return [network for network in self.networks if network["accepted"]]

    def draw(self, path: Path) -> None:
        """Elo against time."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="minutes", ylabel="Elo above the first network")
        for accepted, label, style in ((True, "accepted (sum of the gating matches)", "o-"), (False, "rejected", "x")):
            if points := [(n["seconds"] / 60, n["elo"]) for n in self.networks if n["accepted"] == accepted]:
                axes.plot(*zip(*points, strict=True), style, label=label, color="C0" if accepted else "grey")
        if final := self.final_match:
            low, high = result_of(final).elo_interval
            minutes, label = final["seconds"] / 60, "best against first, directly"
            if math.isinf(low) or math.isinf(high):  # a clean sweep bounds the difference from one side only
                end, marker, words = (low, "^", "at least") if math.isinf(high) else (high, "v", "at most")
                axes.plot(minutes, end, marker, color="C1", label=f"{label}: {words} this (95%)")
            else:
                errors = [[final["elo"] - low], [high - final["elo"]]]
                axes.errorbar([minutes], [final["elo"]], errors, fmt="s", color="C1", capsize=4, label=f"{label} (95%)")
        axes.set_title(f"Self-play on {self.board_size}x{self.board_size}")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", fontsize=9)
        with reporting_write_errors(path), atomic_write(path) as file:
            figure.savefig(file, format="png", dpi=110)


def result_of(entry: dict[str, Any]) -> Result:
    return Result(entry["wins"], entry["losses"], entry["draws"])
