"""The self-play loop's record of what it has done so far, and its figure."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import read_text, reporting_write_errors, write_text
from lightning_tasks.go.engine.games import Result
from lightning_tasks.storage.figures import as_label, save_figure
from lightning_tasks.storage.migrations import upgrade_loop

RECIPE = "go-loop.yaml"
_MAX_BYTES = 100_000_000


@dataclass
class LoopRecord:
    """The loop's progress, saved as loop.json after each stage so that a killed loop redoes at most one stage.

    ``networks`` has an entry for each network, with its name, seconds, accepted and the counts of any gating games.
    ``matches`` has one for each point of the curve, with the network's name, the opponent, seconds and the counts.
    """

    board_size: int
    format_version: int = 3
    generation: int = 1
    stage: str = "selfplay"
    shuffles: list[str] = field(default_factory=list)  # the loop's own; the last is this generation's
    last_epoch: int = 1  # the one that this generation trains
    settings: dict[str, str] = field(default_factory=dict)  # on top of the recipe
    seconds: float = 0.0
    networks: list[dict[str, Any]] = field(default_factory=list)
    matches: list[dict[str, Any]] = field(default_factory=list)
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

    def curves(self) -> dict[str, list[tuple[float, Result]]]:
        """Return the minutes and the result of each match, by its opponent, which is a generation or else a name."""
        own = [] if self.start else self.networks
        names = {network["name"]: f"generation {number}" for number, network in enumerate(own, start=1)}
        curves: dict[str, list[tuple[float, Result]]] = {}
        for match in self.matches:
            opponent = names.get(match["opponent"], match["opponent"])
            curves.setdefault(opponent, []).append((match["seconds"] / 60, result_of(match)))
        return curves

    def draw(self, path: Path) -> None:
        """Draw the results of the matches against time, with a line for each opponent. Nothing is added up."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="minutes", ylabel="Elo above the opponent, with its 95% interval")
        for number, (opponent, points) in enumerate(self.curves().items()):
            colour, line = f"C{number}", [(minutes, result.shown_elo) for minutes, result in points]
            axes.plot(*zip(*line, strict=True), color=colour, label=f"against {as_label(opponent, 40)}")
            for minutes, result in points:
                is_sweep = result.score in (0, 1)
                marker = "o" if not is_sweep else "^" if result.score else "v"
                axes.plot(minutes, result.shown_elo, marker, color=colour)
                if not is_sweep:
                    axes.vlines(minutes, *result.elo_interval, color=colour, alpha=0.4)
        axes.axhline(0, color="grey", linewidth=1)
        axes.set_title(f"Self-play on {self.board_size}x{self.board_size}")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        axes.legend(fontsize=9)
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
