"""What a report shows of a self-play loop whose training run it is given."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from lightning_tasks.core.charts import Chart, Line
from lightning_tasks.go.loop_record import LoopRecord


def loop_files(run: Path, name: str) -> list[Path]:
    """Return the file of this name in the loop's folder, if the run is a loop's training and the file exists."""
    base = run.parent.parent
    is_loop = run == base / "train" / "loop" and (base / "loop.json").is_file()
    return [base / name] if is_loop and (base / name).is_file() else []


def _strength(run: Path, metrics: Mapping[str, float]) -> Iterator[Line]:
    if not (files := loop_files(run, "loop.json")):
        return
    record = LoopRecord.read(files[0])
    for opponent, points in ({} if record is None else record.curves()).items():
        yield Line(f"against {opponent}", tuple((minutes, result.shown_elo) for minutes, result in points))


STRENGTH = Chart(
    title="Strength against time",
    note="Each point is a direct match. A clean sweep is shown at the near end of its 95% interval.",
    x="minutes",
    y="Elo above the opponent",
    read=_strength,
)
