"""What a report shows of a self-play loop whose training run it is given."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from lightning_tasks.core.charts import Chart, Line
from lightning_tasks.core.files import read_text

_MAX_BYTES = 50_000_000


def loop_files(run: Path, name: str) -> list[Path]:
    """Return the file of this name in the loop's folder, if the run is a loop's training and the file exists."""
    base = run.parent.parent
    is_loop = run == base / "train" / "loop" and (base / "loop.json").is_file()
    return [base / name] if is_loop and (base / name).is_file() else []


def _strength(run: Path, metrics: Mapping[str, float]) -> Iterator[Line]:
    if not (files := loop_files(run, "loop.json")):
        return
    record = json.loads(read_text(files[0], _MAX_BYTES))
    kinds = {
        "accepted": [network for network in record["networks"] if network["accepted"]],
        "rejected": [network for network in record["networks"] if not network["accepted"]],
        "best against first": [record["final_match"]] if record.get("final_match") else [],
    }
    for kind, entries in kinds.items():
        points = tuple((entry["seconds"] / 60, float(entry["elo"])) for entry in entries)
        yield Line(kind, points, is_joined=kind == "accepted")


STRENGTH = Chart(
    title="Strength against time",
    note="The sum of the gating matches overstates the gain. The best against the first is a direct match.",
    x="minutes",
    y="Elo above the first network",
    read=_strength,
)
