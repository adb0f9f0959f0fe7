"""The self-play loop's settings, its record of what it has done so far, and its figure."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from lightning_tasks.core.config import setting
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import read_text, reporting_write_errors, write_text
from lightning_tasks.go.engine.games import Result, SelfPlay
from lightning_tasks.storage.figures import save_figure
from lightning_tasks.storage.migrations import upgrade_loop

RECIPE = "go-loop.yaml"
_MAX_BYTES = 100_000_000


class LoopConfig(SelfPlay):
    """The settings of ``go loop`` that hold for one command."""

    generations: int | None = setting(None, at_least=1)
    """The total number of networks to train. The default is 16, or no limit with --time-limit."""
    time_limit: str | None = setting(None)
    """Begin no further stage after this time, given as seconds, 90m, 12h or HH:MM:SS."""
    min_rows: int = setting(6000, at_least=1)
    """The smallest window of rows to train on."""
    samples_per_generation: int = setting(24_000, at_least=1)
    """The number of rows to train on in each generation."""
    gate_games: int = setting(20, at_least=1)
    """The number of games that a new network plays against the best one."""
    gate_visits: int | None = setting(8, at_least=1)  # None stands for as many as in self-play
    """The number of visits for each move of the gating games."""
    gate_score: float | None = setting(None, at_least=0, at_most=1)
    """The fraction of the points that a new network needs to be accepted. The default is 0.4, or 0.5 with --from."""
    final_games: int = setting(100, at_least=0)
    """The number of games that the best network plays against the first at the end."""

    @property
    def last_generation(self) -> int | None:
        """The generation after which the loop ends, or None if only the time limit ends it."""
        return 16 if self.generations is None and self.time_limit is None else self.generations

    def accepts(self, score: float, has_start: bool) -> bool:
        """Return whether a new network that scored this in the gating games replaces the best one.

        A short match is noisy, and from scratch a new network is nearly always the better one, so the default is
        lenient. It is stricter after a trained start, whose strength could be lost.
        """
        default = 0.5 if has_start else 0.4
        return score >= (default if self.gate_score is None else self.gate_score)


@dataclass
class LoopRecord:
    """The loop's progress, saved as loop.json after each stage so that a killed loop redoes at most one stage.

    ``networks`` has an entry for each gated network, with its name, seconds, accepted, elo and the games' counts.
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
        """Draw the Elo of each network against time."""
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
        with reporting_write_errors(path):
            save_figure(figure, path, dpi=110)


def result_of(entry: dict[str, Any]) -> Result:
    return Result(entry["wins"], entry["losses"], entry["draws"])


def newest_network_of_loop(folder: Path) -> Path | None:
    """Return the model file with which a loop plays now, or None if the path is not a loop's folder."""
    if (record := LoopRecord.read(folder / "loop.json")) is None:
        return None
    files = [folder / "models" / network["name"] / "model.bin.gz" for network in record.accepted]
    if not (files := [file for file in files if file.is_file()]):
        raise InputError(f"{folder}: this loop has no network yet. Let it finish a generation.")
    return files[-1]
